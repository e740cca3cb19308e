//===- Translator.h - Runs a syntax tree to build IR ------------*- C++ -*-===//
//
// The translator executes the source once. What is known at compile time is
// computed on the spot, and the rest is emitted.
//
//===----------------------------------------------------------------------===//

#ifndef ATTN_LIB_FRONTEND_TRANSLATOR_H
#define ATTN_LIB_FRONTEND_TRANSLATOR_H

#include "Object.h"
#include "attn/Frontend/Frontend.h"

#include "attn/Dialect/Attn/IR/ScalarBuilder.h"

#include <deque>

namespace mlir::attn::frontend {

struct Arguments {
  std::vector<Object> positional;
  Scope keywords;
};

/// The positions that a slice takes, in its order.
using Positions = SmallVector<int64_t>;

/// What indexes a tensor. A slice with a step stands as a range that covers it.
struct Subscript {
  Values indices;
  /// The rows and columns that the ranges among them span.
  SmallVector<Side, 2> sides;
  /// For each side, the places in its range that such a slice takes, or none.
  SmallVector<Positions, 2> taken;
};

class Translator {
public:
  Translator(llvm::SourceMgr &sources, MLIRContext &context,
             const FrontendOptions &options);

  /// Reads the main file, and gives the kernel that the options ask for.
  const Node &chooseKernel();
  OwningOpRef<ModuleOp> translate();

private:
  [[noreturn]] void fail(const Twine &message) { reject(b.getLoc(), message); }
  Operation *getEnclosingOp() { return b.getInsertionBlock()->getParentOp(); }
  bool isInParallelLoop() {
    return b.getInsertionBlock()->getParent()->getParentOfType<ForallOp>();
  }

  // Object.cpp
  std::string describe(Side side) const;
  std::string describe(Side rows, Side cols) const;
  std::string describe(const Object &object) const;

  // Kernels.cpp: files, imports and signatures.
  Scope *loadFile(unsigned buffer);
  void runImport(const Node &node);
  void bindParameters(const Node &kernel);
  Object declareArgument(const Node &parameter, bool isOutput);
  Attribute declareExtent(const Node &extent);
  void translateKernel(const Node &kernel);
  void checkUpdates(Value output);
  void dropIfUnused(BlockArgument argument);

  // Statements.cpp
  void run(const Node &node);
  void assign(const Node &target, const Object &value);
  void runAssert(const Node &node);
  void runIf(const Node &node);
  Value makeDomain(const Object &iterable, const Node &target);
  void assignItem(const Node &target, Value item, const Object &iterable);
  bool isSpread(const Node &loop);
  void runLoop(const Node &target, const Object &iterable,
               function_ref<void()> runBody);
  void runParallel(const Node &node, Object loop);
  SmallVector<StringRef> findChanged(const Node &statement);
  Scope findCarried(const Node &statement);
  Values getCarriedValues(const Scope &carried, size_t stateCount);
  void setCarriedValues(const Scope &carried, ValueRange values);

  // Expressions.cpp
  /// What a name should have been, for the error if it is unknown.
  enum class Expected : uint8_t { Value, Function, Type };
  Object evaluate(const Node &node, Expected expected = Expected::Value);
  Object evaluateNode(const Node &node);
  Object lookUp(StringRef name, Expected expected);
  [[noreturn]] void failUnknown(StringRef name, Expected expected);
  Object evaluateLogical(const Node &node);
  Object getMember(const Object &object, StringRef name);
  Object evaluateCall(const Node &node);
  Object callFunction(const Object &function, Arguments arguments);

  // Conversions.cpp: casts, promotion and broadcasting.
  Type getType(DType dtype);
  Object toData(const Object &object);
  Object convert(const Object &object, DType to);
  Object broadcast(const Object &data, Side rows, Side cols);
  Values unifyShapes(ArrayRef<Object> operands);
  void unifyTypes(Object &left, Object &right);

  // Arithmetic.cpp: operators and elementwise functions.
  Object foldBinary(StringRef op, const Object &left, const Object &right);
  Object emitPower(const Object &base, const Object &exponent);
  Object raise(const Object &x, const Object &y);
  Object stopGradient(const Object &value);
  /// `value`, whose gradient is given by pairs of an operand and the slope in
  /// it.
  Object withSlopes(const Object &value,
                    ArrayRef<std::pair<Object, Object>> slopes);
  Object divideReals(bool isRemainder, const Object &x, const Object &y);
  Value emitOperator(StringRef op, DType dtype, Value left, Value right);
  Object binary(StringRef op, Object left, Object right);
  Object binary(StringRef op, const Object &left, double right) {
    return binary(op, left, Object::ofReal(right));
  }
  Object unary(StringRef op, const Object &operand);
  Object applyMath(StringRef name, const Object &operand);
  Object select(const Object &condition, Object left, Object right);

  // Indexing.cpp: loads, stores and slices.
  RangeType nameRange(int64_t size, StringRef name);
  Object makeWholeRange(Value first, int64_t size);
  Object getExtent(const Object &view, unsigned axis);
  Positions evaluateSlice(const Node &slice, const Object &extent);
  Subscript evaluateIndices(const Node &subscript, const Object &view,
                            bool isStore);
  Object take(const Object &tile, unsigned side, ArrayRef<int64_t> positions);
  Object addPages(Object view, const Object &table, const Object &size);
  SmallVector<Object, 4> spreadIndices(const Subscript &place);
  Object load(const Node &subscript, const Object &view);
  Object sliceTile(const Node &subscript, const Object &tile);
  void store(const Node &subscript, const Object &value, bool adds = false);

  // Builtins.cpp
  static SmallVector<StringRef> listBuiltins();
  Object callBuiltin(const Object &callee, Arguments arguments);
  Object callLoopBuiltin(StringRef name, Arguments &all);
  Object callSoftmaxMethod(StringRef name, const Object &softmax,
                           std::vector<Object> &args);
  Side toSide(const Object &side);
  Object toTile(const Object &object, StringRef user);
  Object transpose(const Object &object);
  Object fill(const Object &rows, const Object &cols, const Object &value);
  /// A keyword that is False unless it is given.
  bool getFlag(const Arguments &arguments, StringRef name);
  Object dot(const Object &left, const Object &right, bool isFast);
  Object solve(const Object &matrix, const Object &right);
  Object emitCombiner(Combiner combiner, const Object &tile);
  Object callAlongAxis(StringRef name, Arguments &all);
  Object concat(ArrayRef<Object> parts);

  // Searching.cpp: each works along the rows of its tiles.
  Object findTruth(bool isAll, const Object &tile);
  Object holdsAnywhere(bool isAll, const Object &tile);
  Object getPositions(Side side);
  Object markExtremes(Combiner combiner, const Object &tile);
  Object findExtreme(Combiner combiner, const Object &tile);
  Object gather(const Object &tile, const Object &index);

  llvm::SourceMgr &sources;
  const FrontendOptions &options;
  ScalarBuilder b;
  /// Holds the kernel while it is built, and the ops that constants leave.
  OwningOpRef<ModuleOp> scratch;
  unsigned steps = 0;

  std::deque<Node> trees;
  std::deque<Scope> fileScopes;
  std::map<std::string, Scope *> imported;
  Scope *globals = nullptr;
  Scope locals;
  /// The current state of each online softmax in scope.
  SmallVector<Value> states;

  KernelOp kernelOp;
  SmallVector<std::pair<StringAttr, const Node *>> derivedSizes;
  /// The loops around the current statement, outermost first.
  SmallVector<const Node *> loopNodes;
  unsigned parallelRanges = 0;
  /// What the source calls each axis, and the range that runs along it.
  struct Axis {
    StringRef name;
    Value range;
  };
  DenseMap<StringAttr, Axis> axes;
  unsigned callDepth = 0;
  /// The block in which the current function was called, and what it returned.
  Block *callBlock = nullptr;
  std::optional<Object> returned;
};

} // namespace mlir::attn::frontend

#endif // ATTN_LIB_FRONTEND_TRANSLATOR_H
