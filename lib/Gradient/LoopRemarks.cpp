//===- LoopRemarks.cpp - Tells a user what a loop's gradient costs --------===//

#include "Steps.h"

#include "attn/Dialect/Attn/Transforms/Passes.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::attn;
using namespace mlir::attn::gradient;

/// Writes arithmetic on sizes as the language does.
static std::string spell(Value value, bool isOperand) {
  Operation *op = value.getDefiningOp();
  if (!op)
    return cast<KernelOp>(getOwner(value)).getArgumentName(value).str();
  if (auto size = dyn_cast<SizeOp>(op))
    return size.getSizeName().str();
  if (std::optional<double> number = getConstantNumber(value))
    return std::to_string(static_cast<int64_t>(*number));
  if (op->getNumOperands() == 1 ||
      (isa<arith::MaxSIOp>(op) && getConstantNumber(op->getOperand(1)) == 0))
    return spell(op->getOperand(0), isOperand);
  StringRef sign = llvm::TypeSwitch<Operation *, StringRef>(op)
                       .Case([](arith::AddIOp) { return " + "; })
                       .Case([](arith::SubIOp) { return " - "; })
                       .Case([](arith::MulIOp) { return " * "; })
                       .Case<DivOp, arith::DivUIOp>([](auto) { return " // "; })
                       .Default(StringRef());
  // Shared operands could make the whole text exponentially long.
  if (sign.empty() || getSources(value).size() > 16)
    return "...";
  std::string text = spell(op->getOperand(0), true) + sign.str() +
                     spell(op->getOperand(1), true);
  return isOperand ? "(" + text + ")" : text;
}

static std::string spellBytes(Draft &draft, ViewType tape) {
  llvm::StringMap<Value> derived;
  for (KernelOp kernel : draft.getKernels())
    for (DefineOp define : kernel.getOps<DefineOp>())
      derived[define.getTarget()] = define.getValue();
  std::string text;
  int64_t bytes = tape.getElementBytes();
  for (Attribute extent : tape.getExtents()) {
    if (auto name = dyn_cast<StringAttr>(extent))
      text +=
          (derived.contains(name) ? spell(derived[name], true) : name.str()) +
          " * ";
    else
      bytes *= cast<IntegerAttr>(extent).getInt();
  }
  return text + std::to_string(bytes);
}

/// Why no parallel iteration owns the tiles of a loop, and what would help.
/// Empty if that is not the loop's own doing.
static StringRef explainAdding(ForOp loop) {
  if (containsOp<SpanOp>(loop) ||
      (loop->getParentOfType<ForOp>() &&
       !getAxis(loop->getParentOfType<ForOp>().getItems()[0])))
    return "the loop visits a list of blocks that the compiler cannot invert; "
           "it can if at least 64 rows share the list, each block is "
           "tile(entry * S, stop, size=S) for a multiple S of 64, and nothing "
           "else that it loads or learns is indexed by the entry or its place";
  if (containsOp<ScanOp, SolveOp>(loop))
    return "the loop has a scan; if a scan's input depends only on the row or "
           "only on the column, compute it before the kernel";
  if (listOps<ForOp>(loop).size() > 1)
    return "the loop holds another; if that one only adds dots, add their "
           "operands instead, or join them with concat";
  return {};
}

/// A merged loop adds one product to memory in place of two dots, which pays.
static void remarkOnAdding(ForOp loop) {
  for (StoreOp store : loop.getOps<StoreOp>()) {
    bool isOfBlock = llvm::any_of(store.getIndices(), [&](Value index) {
      return getAxis(index) && isDefinedIn(index, loop);
    });
    bool isShared = llvm::any_of(
        getWork(loop->getParentOfType<KernelOp>()).getBody()->getArguments(),
        [&](Value item) {
          return getAxis(item) && !llvm::is_contained(store.getIndices(), item);
        });
    if (StringRef reason = explainAdding(loop);
        !reason.empty() && store.getAdds() && isOfBlock && isShared &&
        isMatrix(store.getValue().getType()) && containsOp<DotOp>(loop))
      emitRemark(store.getLoc(), Cost::Multiple)
          << "each block adds this tile's gradient to memory, so the backward "
             "pass takes about twice as long as with sums on the chip. That is "
             "because "
          << reason;
  }
}

/// Rows that all tiles of a parallel range gather alike.
static void remarkOnGathering(ForOp loop) {
  auto work = loop->getParentOfType<ForallOp>();
  for (ScatterOp scatter : loop.getOps<ScatterOp>()) {
    Type type = scatter.getValue().getType();
    ValueSet sources = getSources(scatter.getIndices());
    if (isMatrix(type) && !getSide(type, 1).axis && containsOp<DotOp>(loop) &&
        llvm::any_of(work.getBody()->getArguments(), [&](Value item) {
          return getAxis(item) && getDomain(item).getOpen() &&
                 !sources.contains(item);
        }))
      emitRemark(scatter.getLoc(), Cost::Multiple)
          << "each block adds the gradient of these rows to memory, so the "
             "backward pass takes about twice as long as with sums on the "
             "chip; all tiles read the same rows, so gather them before the "
             "kernel";
  }
}

void gradient::remarkOnLoops(Draft &draft) {
  for (KernelOp kernel : draft.getKernels())
    for (ForOp loop : listOps<ForOp>(kernel)) {
      remarkOnAdding(loop);
      remarkOnGathering(loop);
      if (Value position = findSearchedPosition(loop))
        emitRemark(position.getLoc(), Cost::Fraction)
            << "a further loop must find where this extreme lies, which adds "
               "up to one forward pass to the backward pass; stop_gradient "
               "around it "
               "avoids that, but changes the gradient unless the extreme "
               "cancels";
      SmallVector<std::string> tapes;
      for (StoreOp store : loop.getOps<StoreOp>())
        if (store.getTape() &&
            !llvm::is_contained(draft.saved, getTarget(store)))
          tapes.push_back(
              nameValue(store.getValue(), "a carried value") + " in " +
              spellBytes(draft, store.getView().getType()) + " bytes");
      // Such a tape is linear in size, and no other form does without it.
      bool isRecurrence = loop == findRecurrence(kernel);
      if (!tapes.empty())
        emitRemark(loop.getLoc(), isRecurrence ? Cost::Slight : Cost::Multiple)
            << "the order of this loop matters, so its gradient keeps a tape "
               "of what it carries into each block: "
            << llvm::join(tapes, ", ")
            << "; a loop needs none if it only adds to what it carries, and "
               "does not read it";
      if (loop.removeReplaysAttr())
        emitRemark(loop.getLoc(), Cost::Asymptotic)
            << "the gradient of this loop runs it again up to each block, "
               "which takes quadratic time, because its order matters and its "
               "bounds are not known before the launch";
    }
}
