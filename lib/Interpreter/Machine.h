//===- Machine.h - The state of the interpreter -----------------*- C++ -*-===//

#ifndef ATTN_LIB_INTERPRETER_MACHINE_H
#define ATTN_LIB_INTERPRETER_MACHINE_H

#include "attn/Dialect/Hopper/IR/HopperDialect.h"
#include "attn/Interpreter/Interpreter.h"

#include <map>

namespace mlir::attn::interpreter {

/// Any value. A scalar is 1 x 1, a slot or a pending tile is its tile, a range
/// is its first, start and stop, and a softmax is a maximum and a sum for each
/// row.
struct Tile {
  explicit Tile(Type type);
  Tile(std::initializer_list<int64_t> integers) : integers(integers) {}

  int64_t size() const { return rows * cols; }
  /// Where an element lies, if axes of size 1 repeat.
  int64_t locate(int64_t row, int64_t col) const {
    return (rows == 1 ? 0 : row) * cols + (cols == 1 ? 0 : col);
  }

  int64_t rows = 1, cols = 1;
  /// One of these is used. An i1 is 0 or 1, and an i32 is extended with its
  /// sign.
  std::vector<float> reals;
  std::vector<int64_t> integers;
};
using TilePtr = std::shared_ptr<const Tile>;
using Tiles = SmallVector<TilePtr>;

inline TilePtr hold(Tile tile) {
  return std::make_shared<Tile>(std::move(tile));
}
attn_type getFloatType(Type element);
Tile transpose(Type type, const Tile *source);

/// Merges the values of two parts of a loop.
void mergeParts(JoinOp op, Tiles &into, ArrayRef<TilePtr> other);

/// For the ops that only compute.
Tile applyElementwise(Operation *op, ArrayRef<const Tile *> operands);
Tiles applyTileOp(Operation *op, ArrayRef<const Tile *> operands);
[[noreturn]] inline void failUnknown(Operation *op) {
  attnrt::fail("'", op->getName().getStringRef().str(),
               "' op cannot be interpreted; the interpreter runs IR from "
               "before hopper-split-roles");
}

/// Parses the program of a call, closes its kernels, and passes it to `body`.
/// Throws the error that `body` reports.
void withProgram(attnrt::Call &call, function_ref<LogicalResult(ModuleOp)> body,
                 bool summarizesMasks = false);

/// As a message starts with it, or nothing if it is not known.
std::string describeLine(Operation *op);

class Machine {
public:
  Machine(attnrt::Call &call, InterpreterOptions options)
      : options(std::move(options)), call(call) {}
  virtual ~Machine() = default;

  void runProgram();
  void run(KernelOp kernel, int run);
  InterpreterStatistics statistics;
  InterpreterOptions options;

protected:
  const Tile &get(Value value) const { return *values.at(value); }
  int64_t getInteger(Value value) const { return get(value).integers.front(); }
  static TilePtr makeInteger(int64_t value) { return hold({value}); }
  void set(ValueRange names, ArrayRef<TilePtr> tiles);
  Tiles getAll(ValueRange names) const;

  Tiles runRegion(Region &region, ArrayRef<TilePtr> arguments);
  virtual void runOp(Operation *op);
  virtual void runParallel(ParallelOp op);
  /// Told of each NaN that is loaded, which it may replace by another.
  virtual void onNanLoaded(const attn_argument &, const char *, float &) {}
  /// Told of each store that leaves a NaN. `value` is what was stored or added.
  virtual void onNanStored(Operation *, const attn_argument &, const char *,
                           float /*value*/) {}

  attnrt::Call &call;

private:
  /// These give the results of their op.
  Tiles evaluate(Operation *op);
  Tiles evaluate(scf::ForOp op);
  Tiles evaluate(scf::WhileOp op);
  Tiles evaluate(SweepOp op);
  Tiles evaluate(FindRunOp op);
  Tiles evaluate(FindOwnerOp op);
  Tiles evaluate(JoinOp op);
  Tiles evaluate(hopper::ColumnsOp op);
  Tiles evaluate(SizeOp op);
  LogicalResult bind(KernelOp kernel, BlockArgument argument);
  void print(PrintOp op);

  // Memory.cpp
  Tiles evaluate(LoadOp op);
  Tiles evaluate(hopper::FetchOp op);
  Tiles gather(Value view, ValueRange indices, Type type);
  Tiles evaluate(GatherOp op) {
    return gather(op.getView(), op.getIndices(), op.getType());
  }
  Tiles evaluate(RecallOp op) {
    return gather(op.getView(), op.getIndices(), op.getType());
  }
  Tiles evaluate(BoundsOp op);
  void scatter(ScatterOp op);
  void read(Tile &tile, int64_t element, const attn_argument &tensor,
            const char *address);
  char *locate(Operation *op, Value view, ArrayRef<int64_t> indices);
  using Visitor = function_ref<void(int64_t element, char *address,
                                    bool rowExists, bool colExists)>;
  void forEachElement(Operation *op, Value view, ValueRange indices,
                      const Tile &tile, Visitor visit);
  Tile load(Operation *op, Type type, Value view, ValueRange indices,
            bool zeroRows, bool zeroCols);
  void store(Operation *op, Value value, Value view, ValueRange indices,
             bool adds);
  void write(Operation *op, const attn_argument &tensor, char *address,
             const Tile &tile, int64_t element, bool adds);
  void forEachIndex(Value view, ValueRange indexTiles,
                    function_ref<void(int64_t element, char *address)> visit);
  const attn_argument &getTensor(Value view) const {
    return *tensors.at(getStorage(view));
  }

  DenseMap<Value, TilePtr> values;
  DenseMap<Value, const attn_argument *> tensors;
  DenseSet<Location> warned;
  /// Counts parallel iterations from 1. By pages of addresses, the last one
  /// that stored to each, negative if it added.
  int32_t iteration = 0;
  DenseMap<uintptr_t, std::vector<int32_t>> writers;
  int64_t claims = 0, runsBefore = 0;
  /// By slot, the parts that were handed in and wait for others.
  std::map<int64_t, Tiles> parts;
};

/// Makes the temporaries, and clears what the kernels take to start as zeros.
void prepareMemory(attnrt::Call &call, ArrayRef<KernelOp> kernels);

/// Each kernel with the number of its run, in the order in which they run.
SmallVector<std::pair<KernelOp, int>> listRuns(attnrt::Call &call,
                                               ArrayRef<KernelOp> kernels);

} // namespace mlir::attn::interpreter

#endif // ATTN_LIB_INTERPRETER_MACHINE_H
