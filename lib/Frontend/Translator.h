//===- Translator.h - Runs a syntax tree to build IR ------------*- C++ -*-===//
//
// The translator executes the source once. What is known at compile time is
// computed on the spot, and the rest is emitted. After the first error every
// expression is Invalid, and no further error is reported.
//
//===----------------------------------------------------------------------===//

#ifndef ATTN_LIB_FRONTEND_TRANSLATOR_H
#define ATTN_LIB_FRONTEND_TRANSLATOR_H

#include "Syntax.h"
#include "attn/Frontend/Frontend.h"

#include "llvm/ADT/MapVector.h"

#include <deque>

namespace mlir::attn::frontend {

/// In the order of promotion.
enum class DType : uint8_t { Bool, I32, I64, U32, E4M3, E5M2, F16, BF16, F32 };
inline bool isFloat(DType type) { return type >= DType::E4M3; }
inline bool isEightBit(DType type) {
  return isFloat(type) && type < DType::F16;
}
inline bool isSigned(DType type) {
  return type == DType::I32 || type == DType::I64;
}
StringRef getName(DType type);
std::optional<DType> parseDType(StringRef name);

/// One side of a tile. Sides that come from one loop share its `range`.
struct Axis {
  bool operator==(const Axis &other) const {
    return size == other.size && range == other.range;
  }
  std::string describe() const;

  int64_t size = 1;
  Value range;
  StringRef name;
  /// Positions outside the range are known to hold zero.
  bool isZeroOutside = false;
};

struct Object;
using Scope = llvm::MapVector<StringRef, Object>;

/// Whatever an expression can stand for.
struct Object {
  enum Kind : uint8_t {
    Invalid,
    Nothing,
    Constant, // dtype, and integer or real
    Data,     // dtype, value, and for a tile rows and cols
    Range,    // value, rows
    View,     // dtype, value, text; if paged, items: its table, integer
    Softmax,  // integer: the index of its state; rows
    Type,     // dtype
    String,   // text
    Tuple,    // items
    Tiles,    // items: start and stop; integer: the size or 0
    Count,    // items: start and stop
    Parallel, // items
    Function, // node, scope
    Module,   // scope
    Builtin,  // text, and in items the object that it is a method of
  };

  static Object ofInteger(int64_t integer) {
    return {.kind = Constant, .dtype = DType::I64, .integer = integer};
  }
  static Object ofBool(bool truth) {
    return {.kind = Constant, .dtype = DType::Bool, .integer = truth};
  }
  static Object ofReal(double real) {
    return {.kind = Constant, .dtype = DType::F32, .real = real};
  }

  explicit operator bool() const { return kind != Invalid; }
  bool isNumeric() const {
    return kind == Constant || kind == Data || kind == Range;
  }
  bool isTile() const {
    return kind == Range || (kind == Data && attn::isTile(value.getType()));
  }
  bool isSignedScalar() const {
    return isNumeric() && !isTile() && isSigned(dtype);
  }
  bool isConstantInteger() const { return kind == Constant && isSigned(dtype); }
  double getNumber() const {
    return isFloat(dtype) ? real : static_cast<double>(integer);
  }
  std::string describe() const;

  Kind kind = Invalid;
  DType dtype = DType::I64;
  bool isReversed = false, isAligned = false;
  /// For a loop that may be split: the size of a part, or 0 for any.
  std::optional<int64_t> partSize;
  int64_t integer = 0;
  double real = 0;
  Value value;
  Axis rows, cols;
  StringRef text;
  std::vector<Object> items;
  const Node *node = nullptr;
  Scope *scope = nullptr;
};

struct Arguments {
  std::vector<Object> positional;
  Scope keywords;
};

class Translator {
public:
  Translator(llvm::SourceMgr &sources, MLIRContext &context,
             const FrontendOptions &options)
      : sources(sources), options(options),
        b(UnknownLoc::get(&context), &context) {}

  OwningOpRef<ModuleOp> translate();
  std::optional<SourceSignature> readSignature();

private:
  Object fail(const Twine &message);
  template <typename Op, typename... Args>
  Value emit(Args &&...args) {
    return b.createOrFold<Op>(std::forward<Args>(args)...);
  }

  // Kernels.cpp: files, imports and signatures.
  Scope *loadFile(unsigned buffer);
  void runImport(const Node &node);
  const Node *chooseKernel(const Scope &file);
  void bindParameters(const Node &kernel);
  Type declareArgument(const Node &parameter, bool isOutput, Object &object);
  Attribute declareExtent(const Node &extent);
  void translateKernel(const Node &kernel);
  void dropUnreadInputs(const Node &kernel);

  // Statements.cpp
  void run(const Node &node);
  void assign(const Node &target, const Object &value);
  void runAssert(const Node &node);
  void runIf(const Node &node);
  Value getOrigin(const Object &iterable);
  Value countIterations(const Object &iterable);
  Value allowSplit(const Object &iterable, Value count,
                   ArrayRef<StringRef> carried);
  Object getIteration(const Object &iterable, Value index, Value count,
                      const Node &target, bool alignToEnd);
  void runLoop(const Node &target, const Object &iterable,
               function_ref<void()> runBody);
  void runParallel(const Node &node, Object loop);
  SmallVector<StringRef> findCarried(const Node &block, const Node &target);
  SmallVector<Value> getCarriedValues(ArrayRef<StringRef> names,
                                      const Scope &expected, size_t stateCount);
  void setCarriedValues(ArrayRef<StringRef> names, const Scope &expected,
                        ValueRange values);

  // Expressions.cpp
  Object evaluate(const Node &node);
  Object evaluateNode(const Node &node);
  Object lookUp(StringRef name);
  Object evaluateLogical(const Node &node);
  Object getMember(const Object &object, StringRef name);
  Object evaluateCall(const Node &node);
  Object callFunction(const Object &function, Arguments arguments);

  // Arithmetic.cpp: types, broadcasting and operators.
  Type getType(DType dtype, const Axis &rows, const Axis &cols, bool isTile);
  Value getIndex(int64_t value) {
    return emit<arith::ConstantIntOp>(value, 64);
  }
  Object toData(const Object &object);
  Object convert(const Object &object, DType to);
  Object broadcast(const Object &data, const Axis &rows, const Axis &cols);
  bool unifyShapes(MutableArrayRef<Object> operands);
  bool unifyTypes(Object &left, Object &right);
  Object foldBinary(StringRef op, const Object &left, const Object &right);
  Object emitPower(const Object &base, const Object &exponent);
  Value emitIntegerOp(StringRef op, DType dtype, Value left, Value right);
  Object binary(StringRef op, Object left, Object right);
  Object unary(StringRef op, const Object &operand);
  Object applyMath(StringRef name, const Object &operand);
  Object select(Object condition, Object left, Object right);

  // Indexing.cpp: loads, stores and slices.
  Object makeRange(Value first, Value stop, Value start, const Axis &axis);
  Object getExtent(const Object &view, unsigned axis);
  Object evaluateSlice(const Node &slice, const Object &extent);
  std::vector<Object> evaluateIndices(const Node &subscript,
                                      const Object &view);
  Object addPages(Object view, const Object &table, const Object &size);
  Object load(const Node &subscript, const Object &view);
  Object sliceTile(const Node &subscript, const Object &tile);
  void store(const Node &subscript, const Object &value);

  // Builtins.cpp
  static bool isBuiltin(StringRef name);
  Object callBuiltin(const Object &callee, Arguments arguments);
  Object callLoopBuiltin(StringRef name, std::vector<Object> &args,
                         Arguments &all);
  Object callSoftmaxMethod(StringRef name, const Object &softmax,
                           std::vector<Object> &args);
  std::optional<Axis> toAxis(const Object &side);
  Object toTile(const Object &object, StringRef user);
  Object transpose(const Object &object);
  Object fillOutside(Object tile, bool alongCols, double fill);
  Object fill(const Object &rows, const Object &cols, const Object &value);
  Object dot(const Object &left, const Object &right);
  Object combine(StringRef name, const Object &source, Arguments &all);
  Object concat(ArrayRef<Object> parts);

  llvm::SourceMgr &sources;
  const FrontendOptions &options;
  ImplicitLocOpBuilder b;
  bool hasFailed = false;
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
  unsigned callDepth = 0;
  /// The block in which the current function was called, and what it returned.
  Block *callBlock = nullptr;
  std::optional<Object> returned;
};

} // namespace mlir::attn::frontend

#endif // ATTN_LIB_FRONTEND_TRANSLATOR_H
