//===- AttnDialect.h - The attn dialect -------------------------*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_IR_ATTNDIALECT_H
#define ATTN_DIALECT_ATTN_IR_ATTNDIALECT_H

#include "attn/Dialect/Attn/IR/Remarks.h"
#include "attn/Dialect/Attn/IR/Schedule.h"
#include "attn/Runtime/Chip.h"
#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/IR/TypeUtilities.h"

namespace mlir::attn {

/// The longest side of a tile. It bounds the code that one op can expand to.
constexpr int64_t kMaxTileSide = 1024;
constexpr unsigned kMaxViewRank = 8;

/// The sides of a tile. A scalar counts as 1 x 1.
int64_t getRows(Type type);
int64_t getCols(Type type);
inline bool isTile(Type type) { return isa<RankedTensorType>(type); }
inline bool isMatrix(Type type) {
  return getRows(type) > 1 && getCols(type) > 1;
}

/// Whether a scalar or tile holds e4m3 or e5m2.
inline bool isEightBit(Type type) {
  return isa<Float8E4M3FNType, Float8E5M2Type>(getElementTypeOrSelf(type));
}
/// Whether tiles of such elements can widen to 16-bit floats as they are
/// loaded.
inline bool isWidenable(Type element) {
  return isEightBit(element) || element.isInteger(8);
}
/// The name that the language has for a float type.
StringRef getFloatName(Type element);

/// One side of a tile. In the open form, `axis` names the range that it runs
/// over.
struct Side {
  bool operator==(const Side &) const = default;

  int64_t size = 1;
  StringAttr axis;
};

/// Side 0 is the rows, and 1 the columns.
Side getSide(Type tile, unsigned side);
/// The side that the positions of a range make.
Side getSide(Value range);
RankedTensorType makeTileType(Side rows, Side cols, Type element);

/// The same shape, or a scalar again, with other elements.
Type withElement(Type type, Type element);
/// A softmax counts as its column, and any other type as itself.
Type getShapeOf(Type type);
Type getTransposedType(Type tile);
Type getColumnType(Type tile);
Type getMaskType(Type tile);

/// How the consumers share a tile, by the encoding in its type.
struct Holding {
  /// `type` may be a tile, a softmax or a scalar.
  Holding(Type type, int64_t consumers);

  /// Whether each consumer holds all rows.
  bool hasAllRows = false, isByColumns = false;
  /// The rows that are held at once. A taller tile takes further slabs.
  int64_t slabRows;
  /// The columns that one consumer holds.
  int64_t cols;
  /// How many rows and columns one thread holds.
  int64_t ownRows, ownCols;
};

/// The registers that a tile takes in each thread that holds it.
int64_t countRegisters(Type tile, int64_t consumers);
int64_t countBytes(Type tile);

} // namespace mlir::attn

#include "attn/Dialect/Attn/IR/AttnDialect.h.inc"
#include "attn/Dialect/Attn/IR/AttnEnums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "attn/Dialect/Attn/IR/AttnAttrs.h.inc"
#define GET_TYPEDEF_CLASSES
#include "attn/Dialect/Attn/IR/AttnTypes.h.inc"
#define GET_OP_CLASSES
#include "attn/Dialect/Attn/IR/AttnOps.h.inc"

namespace mlir::attn {

/// The axes of a view that `indices` covers with ranges.
SmallVector<unsigned, 2> getRangeAxes(ValueRange indices);
/// Whether columns of indices give the rows of a load.
inline bool gathersRows(ValueRange indices) {
  return llvm::any_of(indices.getTypes(), isTile);
}

/// The argument that holds a view's elements, which for a paged one is its
/// pages.
BlockArgument getStorage(Value view);

/// The kernels of a module, in the order in which they run.
SmallVector<KernelOp> getKernels(ModuleOp module);
/// Null for a lone kernel.
ProgramOp getProgram(ModuleOp module);

inline bool isOpen(KernelOp kernel) {
  return kernel.getStage() == KernelStage::Open;
}
/// Whether `kernel` has ops that only the open form may have.
bool hasOpenOps(KernelOp kernel);

/// The chip that the module around `op` names.
const attnrt::Chip &getChip(Operation *op);
void setChip(ModuleOp module, const attnrt::Chip &chip);
/// The GPU that a module is assembled for.
attnrt::Target getAssemblyTarget(ModuleOp module);

int64_t getOpenSize(const Schedule &schedule, OpenSize size);

/// Gives an `attn.for` or `attn.forall` its block, and moves `b` into it.
Block *createLoopBody(OpBuilder &b, Operation *loop);

/// The attributes that the dialect declares for other dialects' ops.
constexpr StringLiteral kChipAttribute =
                            AttnDialect::ChipAttrHelper::getNameStr(),
                        kGuardAttribute =
                            AttnDialect::GuardAttrHelper::getNameStr(),
                        kProgramAttribute =
                            AttnDialect::ProgramAttrHelper::getNameStr(),
                        kRoundedAttribute =
                            AttnDialect::RoundedAttrHelper::getNameStr(),
                        kTargetAttribute =
                            AttnDialect::TargetAttrHelper::getNameStr(),
                        kUnroundedAttribute =
                            AttnDialect::UnroundedAttrHelper::getNameStr();

/// Ends the name of an 8-bit temporary whose columns lie as a dot sums them: of
/// each 16, first 0, 1, 8 and 9, then 2, 3, 10 and 11, and so on. That is how
/// registers hold them. Only TMA may touch it, so no program can tell.
constexpr StringLiteral kInterleavedSuffix = ".interleaved";
inline bool isInterleaved(Value view) {
  return view.getParentRegion()
      ->getParentOfType<KernelOp>()
      .getArgumentName(view)
      .ends_with(kInterleavedSuffix);
}

/// Checks that `indices` select a value of type `accessed` from `view`.
LogicalResult verifyAccess(Operation *op, Value view, ValueRange indices,
                           Type accessed, bool isWrite);

/// Checks the types that a region of one block takes and yields.
LogicalResult verifyRegion(Region &region, TypeRange takes, TypeRange yields);

/// Checks the shapes of `source[index] = result`.
LogicalResult verifyPick(Operation *op, Type source, Type index, Type result);

/// Checks the shapes of `lhs @ rhs = result`.
LogicalResult verifyProduct(Operation *op, Type lhs, Type rhs, Type result);

/// The value that a combiner leaves unchanged.
float getIdentity(Combiner combiner);

/// The value of a constant scalar or of a constant tile that repeats one value.
std::optional<double> getConstantNumber(Value value);

/// `root` and the ops within it that are an `Op`, inner ones first.
template <typename Op = Operation *>
SmallVector<Op> listOps(Operation *root) {
  SmallVector<Op> ops;
  root->walk([&](Op op) { ops.push_back(op); });
  return ops;
}

template <typename... Ops>
bool containsOp(Operation *root) {
  return root
      ->walk([](Operation *op) { return WalkResult(failure(isa<Ops...>(op))); })
      .wasInterrupted();
}

/// Stores and scatters have the value, the view and the indices as their
/// operands.
inline bool isWrite(Operation *op) { return isa<StoreOp, ScatterOp>(op); }

/// Whether `op` adds to memory.
inline bool isAdding(Operation *op) {
  return isa<StoreOp>(op)
             ? cast<StoreOp>(op).getAdds()
             : isa<ScatterOp>(op) && !cast<ScatterOp>(op).getReplaces();
}

/// Whether an output is read back, or stored to at computed places. All
/// accesses to it then wait for those before them.
inline bool isKeptInOrder(Value view) {
  return llvm::any_of(view.getUsers(), [](Operation *user) {
    return isa<RecallOp>(user) || (isa<ScatterOp>(user) && !isAdding(user));
  });
}

inline bool isReal(Value value) {
  return isa<FloatType>(getElementTypeOrSelf(value));
}

/// Gives `value` another shape or encoding. A constant's elements follow.
void retype(Value value, Type type);

/// Whether `op` only computes scalars.
inline bool isScalarWork(Operation *op) {
  return isPure(op) && op->getNumRegions() == 0 &&
         llvm::all_of(op->getResultTypes(),
                      [](Type type) { return type.isIntOrFloat(); });
}

/// Whether every position of `range` is known to exist.
bool isWhole(RangeOp range);

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_IR_ATTNDIALECT_H
