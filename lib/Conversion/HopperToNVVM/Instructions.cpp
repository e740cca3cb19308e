//===- Instructions.cpp - Single NVVM and PTX instructions ----------------===//
//
// Inline PTX is kept for what NVVM lacks: predicates, which keep a basic block
// whole, a wait loop that does not sleep, and wgmma from registers.
//
//===----------------------------------------------------------------------===//

#include "ThreadBuilder.h"

using namespace mlir;
using namespace mlir::hopper;

Value ThreadBuilder::intrinsic(StringRef name, Type result,
                               ValueRange operands) {
  return LLVM::CallIntrinsicOp::create(*this, result, getStringAttr(name),
                                       operands)
      .getResult(0);
}

Values ThreadBuilder::inlinePtx(const Twine &text, const Twine &constraints,
                                TypeRange results, ValueRange operands,
                                bool hasEffects) {
  SmallVector<Type> types(results);
  if (types.size() > 1)
    types = {LLVM::LLVMStructType::getLiteral(getContext(), types)};
  auto op = LLVM::InlineAsmOp::create(
      *this, TypeRange(types), operands, text.str(), constraints.str(),
      hasEffects, false, LLVM::TailCallKind::None, nullptr, nullptr);
  if (results.size() <= 1)
    return op->getResults();
  return llvm::map_to_vector<6>(
      llvm::seq<int64_t>(static_cast<int64_t>(results.size())),
      [&](int64_t i) -> Value {
        return LLVM::ExtractValueOp::create(*this, op.getRes(), i);
      });
}

Values ThreadBuilder::choose(Value condition, function_ref<Values()> then,
                             function_ref<Values()> otherwise) {
  // The result types are known only once a branch is built.
  auto draft = scf::IfOp::create(*this, TypeRange(), condition, false, false);
  for (auto [region, build] :
       llvm::zip(draft->getRegions(), std::array{then, otherwise})) {
    createBlock(&region);
    scf::YieldOp::create(*this, build());
  }
  setInsertionPointAfter(draft);
  auto branch = scf::IfOp::create(*this, draft.thenYield().getOperandTypes(),
                                  condition, false, false);
  for (auto [from, to] : llvm::zip(draft->getRegions(), branch->getRegions()))
    to.takeBody(from);
  draft.erase();
  return branch.getResults();
}

Value ThreadBuilder::pin(Value value) {
  return inlinePtx("", value.getType().isF32() ? "=f,0" : "=r,0",
                   value.getType(), value)[0];
}

Value ThreadBuilder::combine(attn::Combiner combiner, Value x, Value y) {
  switch (combiner) {
  case attn::Combiner::Sum:
    return fadd(x, y);
  case attn::Combiner::Product:
    return fmul(x, y);
  case attn::Combiner::Max:
    return emit<arith::MaximumFOp>(x, y);
  case attn::Combiner::Min:
    return emit<arith::MinimumFOp>(x, y);
  }
  llvm_unreachable("unknown combiner");
}

Value ThreadBuilder::pack(Type half, Value low, Value high) {
  if (attn::getConstantNumber(low) == 0 && attn::getConstantNumber(high) == 0)
    return i32(0);
  StringRef name =
      half.isF16() ? "llvm.nvvm.ff2f16x2.rn" : "llvm.nvvm.ff2bf16x2.rn";
  return bitcast(getI32Type(),
                 intrinsic(name, VectorType::get(2, half), {high, low}));
}

Value ThreadBuilder::unpack(Type half, Value pair, int64_t which) {
  if (half.isBF16())
    return bitcast(getF32Type(),
                   which ? both(pair, 0xFFFF0000) : mul(pair, 0x10000));
  Value element = LLVM::ExtractElementOp::create(
      *this, bitcast(VectorType::get(2, half), pair), i32(which));
  return emit<arith::ExtFOp>(getF32Type(), element);
}

Value ThreadBuilder::shuffle(Value value, Value fromLane) {
  Type type = value.getType();
  if (type.isInteger(64)) {
    Value low = widen(shuffle(narrow(value), fromLane));
    return either(
        mul(widen(shuffle(narrow(shr(value, 32)), fromLane)), int64_t{1} << 32),
        low);
  }
  if (type.isInteger(1))
    return ne(shuffle(emit<arith::ExtUIOp>(getI32Type(), value), fromLane), 0);
  return NVVM::ShflOp::create(*this, type, i32(-1), value, fromLane, i32(31),
                              NVVM::ShflKind::idx, nullptr);
}

Value ThreadBuilder::shuffleXor(Value value, int mask) {
  return NVVM::ShflOp::create(*this, value.getType(), i32(-1), value, i32(mask),
                              i32(31), NVVM::ShflKind::bfly, nullptr);
}

Value ThreadBuilder::any(Value condition) {
  return NVVM::VoteSyncOp::create(*this, getI1Type(), i32(-1), condition,
                                  NVVM::VoteSyncKind::any);
}

Value ThreadBuilder::ballot(Value condition) {
  return NVVM::VoteSyncOp::create(*this, getI32Type(), i32(-1), condition,
                                  NVVM::VoteSyncKind::ballot);
}

void ThreadBuilder::syncThreads(Value barrier, int64_t threads) {
  LLVM::CallIntrinsicOp::create(
      *this, getStringAttr("llvm.nvvm.barrier.cta.sync.aligned.count"),
      ValueRange{barrier, i32(threads)});
}

void ThreadBuilder::fenceAsyncProxy() {
  NVVM::FenceProxyOp::create(
      *this, NVVM::ProxyKind::async_shared,
      NVVM::SharedSpaceAttr::get(getContext(), NVVM::SharedSpace::shared_cta));
}

Value ThreadBuilder::sharedPointer(Value offset) {
  return LLVM::GEPOp::create(*this, shared.getType(), getI8Type(), shared,
                             offset);
}

Value ThreadBuilder::sharedAddress(Value offset) {
  return add(LLVM::PtrToIntOp::create(*this, getI32Type(), shared), offset);
}

Value ThreadBuilder::loadShared(Type type, Value offset, bool isVolatile) {
  return LLVM::LoadOp::create(*this, type, sharedPointer(offset), 0,
                              isVolatile);
}

void ThreadBuilder::storeShared(Value value, Value offset, bool isVolatile) {
  LLVM::StoreOp::create(*this, value, sharedPointer(offset), 0, isVolatile);
}

Value ThreadBuilder::loadGlobal(Value address, unsigned bytes,
                                Value condition) {
  bool isWide = bytes == 8;
  return inlinePtx(
      "mov.b" + Twine(isWide ? 64 : 32) + " $0, 0; @$2 ld.global.nc.u" +
          Twine(8 * bytes) + " $0, [$1];",
      isWide ? "=&l,l,b" : "=&r,l,b", isWide ? getI64Type() : getI32Type(),
      {address, condition}, false)[0];
}

void ThreadBuilder::storeGlobal(Value bits, Value address, unsigned bytes,
                                Value condition) {
  inlinePtx("@$2 st.global.u" + Twine(8 * bytes) + " [$0], $1;",
            bytes == 8 ? "l,l,b" : "l,r,b", {}, {address, bits, condition});
}

void ThreadBuilder::initBarrier(Value offset, int64_t arrivals) {
  NVVM::MBarrierInitOp::create(*this, sharedPointer(offset), i32(arrivals),
                               Value());
}

void ThreadBuilder::waitBarrier(Value offset, Value phase) {
  inlinePtx(
      "{ .reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 "
      "done, [$0], $1; @!done bra retry; }",
      "r,r,~{memory}", {}, {sharedAddress(offset), phase});
}

void ThreadBuilder::arrive(Value offset) {
  inlinePtx("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", "r,b,~{memory}", {},
            {sharedAddress(offset), eq(lane, 0)});
}

Value ThreadBuilder::createVariable() {
  InsertionGuard guard(*this);
  setInsertionPointToStart(entry);
  Value variable = LLVM::AllocaOp::create(
      *this, LLVM::LLVMPointerType::get(getContext()), getI32Type(), i32(1));
  set(variable, i32(0));
  return variable;
}
