//===- ThreadBuilder.cpp - Single NVVM and PTX instructions ---------------===//
//
// Inline PTX is kept for what NVVM lacks: predicates, which keep a basic block
// whole, a wait loop that does not sleep, and wgmma from registers.
//
//===----------------------------------------------------------------------===//

#include "ThreadBuilder.h"

#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::hopper;

Value ThreadBuilder::intrinsic(StringRef name, Type result,
                               ValueRange operands) {
  return LLVM::CallIntrinsicOp::create(*this, result, getStringAttr(name),
                                       operands)
      .getResult(0);
}

static Values extractFields(ThreadBuilder &b, Value structure) {
  Values fields;
  auto type = cast<LLVM::LLVMStructType>(structure.getType());
  for (int64_t i : llvm::seq(std::ssize(type.getBody())))
    fields.push_back(LLVM::ExtractValueOp::create(b, structure, i));
  return fields;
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
  if (results.size() > 1)
    return extractFields(*this, op.getRes());
  return op->getResults();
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

Value ThreadBuilder::combineQuad(attn::Combiner combiner, Value value) {
  value = combine(combiner, value, shuffleXor(value, 1));
  return combine(combiner, value, shuffleXor(value, 2));
}

Value ThreadBuilder::divideOften(bool isRemainder, Value x, Value y) {
  Value inverse;
  {
    // All who divide by it share this.
    InsertionGuard guard(*this);
    setInsertionPointAfterValue(y);
    inverse = udiv(integer(y.getType(), -1), y);
  }
  Value quotient = arith::MulUIExtendedOp::create(*this, x, inverse).getHigh();
  // That product may be too small by 1.
  quotient =
      select(below(sub(x, mul(quotient, y)), y), quotient, add(quotient, 1));
  return isRemainder ? sub(x, mul(quotient, y)) : quotient;
}

/// Divides the sizes. A negative quotient is the complement of one whose
/// dividend is smaller by 1.
Value ThreadBuilder::divideDown(bool isRemainder, Value x, Value y,
                                bool isNarrow, bool isFrequent) {
  APInt constant;
  bool isConstant = matchPattern(y, m_ConstantInt(&constant));
  if (isConstant && constant.isStrictlyPositive() && constant.isPowerOf2())
    return isRemainder ? andi(x, sub(y, 1))
                       : emit<arith::ShRSIOp>(x, i64(constant.logBase2()));
  Type type = isNarrow ? getI32Type() : getI64Type();
  auto toType = [&](Value value) { return isNarrow ? narrow(value) : value; };
  auto getSize = [&](Value value) {
    return select(lt(value, 0), sub(i64(0), value), value);
  };
  Value divisor;
  {
    // All who divide by it share this.
    InsertionGuard guard(*this);
    if (isFrequent && !isConstant)
      setInsertionPointAfterValue(y);
    divisor =
        toType(emit<arith::MinUIOp>(select(eq(y, 0), i64(-1), getSize(y)),
                                    i64(isNarrow ? int64_t{UINT32_MAX} : -1)));
  }
  Value isNegative = ori(andi(gt(y, 0), lt(x, 0)), andi(lt(y, 0), gt(x, 0)));
  Value size = sub(toType(getSize(x)), emit<arith::ExtUIOp>(type, isNegative));
  Value quotient = isFrequent && !isConstant
                       ? divideOften(/*isRemainder=*/false, size, divisor)
                       : udiv(size, divisor);
  quotient =
      xori(isNarrow ? widen(quotient) : quotient, widenSigned(isNegative));
  return isRemainder ? select(eq(y, 0), y, sub(x, mul(quotient, y))) : quotient;
}

Value ThreadBuilder::permuteBytes(Value low, Value high, int64_t selector) {
  return intrinsic("llvm.nvvm.prmt", getI32Type(), {low, high, i32(selector)});
}

Value ThreadBuilder::pack(Type element, ValueRange reals) {
  if (llvm::all_of(
          reals, [](Value real) { return attn::getConstantNumber(real) == 0; }))
    return i32(0);
  std::string name = attn::getFloatName(element).str();
  if (!attn::isEightBit(element))
    return bitcast(getI32Type(), intrinsic("llvm.nvvm.ff2" + name + "x2.rn",
                                           VectorType::get(2, element),
                                           {reals[1], reals[0]}));
  return packBytes(element, reals);
}

Value ThreadBuilder::unpack(Type element, Value packed, int64_t which) {
  if (attn::isEightBit(element))
    return unpack(getF16Type(),
                  widenPair(element, getF16Type(), packed, which / 2),
                  which % 2);
  if (element.isBF16())
    return bitcast(getF32Type(),
                   which ? andi(packed, 0xFFFF0000) : mul(packed, 0x10000));
  Value half = LLVM::ExtractElementOp::create(
      *this, bitcast(VectorType::get(2, element), packed), i32(which));
  return emit<arith::ExtFOp>(getF32Type(), half);
}

Value ThreadBuilder::shuffle(Value value, Value fromLane) {
  Type type = value.getType();
  if (type.isInteger(64)) {
    Value low = widen(shuffle(narrow(value), fromLane));
    return ori(
        mul(widen(shuffle(narrow(shr(value, 32)), fromLane)), int64_t{1} << 32),
        low);
  }
  if (type.isInteger(1))
    return ne(shuffle(toWord(value), fromLane), 0);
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

void ThreadBuilder::syncThreads(Value barrier, int64_t threads, bool waits) {
  StringRef name = waits ? "llvm.nvvm.barrier.cta.sync.aligned.count"
                         : "llvm.nvvm.barrier.cta.arrive.aligned.count";
  LLVM::CallIntrinsicOp::create(*this, getStringAttr(name),
                                ValueRange{barrier, i32(threads)});
}

void ThreadBuilder::fence(StringRef order) {
  inlinePtx("fence." + (chip->hasTma ? order : "acq_rel") + ".gpu;",
            "~{memory}", {}, {});
}

void ThreadBuilder::fenceAsyncProxy() {
  if (chip->hasTma)
    NVVM::FenceProxyOp::create(
        *this, NVVM::ProxyKind::async_shared,
        NVVM::SharedSpaceAttr::get(getContext(),
                                   NVVM::SharedSpace::shared_cta));
}

Value ThreadBuilder::sharedPointer(Value offset) {
  return LLVM::GEPOp::create(*this, sharedBase.getType(), getI8Type(),
                             sharedBase, offset);
}

Value ThreadBuilder::sharedAddress(Value offset) {
  return add(LLVM::PtrToIntOp::create(*this, getI32Type(), sharedBase), offset);
}

Value ThreadBuilder::swizzle(Value buffer, Value row, Value colBytes,
                             int64_t panelBytes) {
  Value within = xori(urem(colBytes, kPanelBytes), mul(urem(row, 8), 16));
  Value inPanel = add(mul(row, kPanelBytes), within);
  return add(buffer,
             add(inPanel, mul(udiv(colBytes, kPanelBytes), panelBytes)));
}

/// Moves a swizzled offset along its row. Deriving each offset from one that
/// changes keeps ptxas from holding them all in registers.
Value ThreadBuilder::moveRight(const SharedLayout &layout, Value offset,
                               int64_t bytes) {
  return add(xori(offset, bytes % kPanelBytes),
             bytes / kPanelBytes * layout.getPanelBytes());
}

Value ThreadBuilder::loadShared(Type type, Value offset) {
  return LLVM::LoadOp::create(*this, type, sharedPointer(offset));
}

/// LLVM would turn an addition of 0 into a load.
Value ThreadBuilder::addShared(Value offset, int64_t term) {
  return inlinePtx("atom.relaxed.cta.shared.add.u32 $0, [$1], $2;",
                   "=r,r,r,~{memory}", getI32Type(),
                   {sharedAddress(offset), i32(term)})[0];
}

void ThreadBuilder::storeShared(Value value, Value offset, bool isVolatile) {
  LLVM::StoreOp::create(*this, value, sharedPointer(offset), 0, isVolatile);
}

Value ThreadBuilder::loadGlobal(Value address, unsigned bytes, Value condition,
                                bool isReadOnly) {
  bool isWide = bytes == 8;
  return inlinePtx(
      "mov.b" + Twine(isWide ? 64 : 32) + " $0, 0; @$2 ld.global" +
          (isReadOnly ? ".nc.u" : ".u") + Twine(8 * bytes) + " $0, [$1];",
      isWide ? "=&l,l,b" : "=&r,l,b", isWide ? getI64Type() : getI32Type(),
      {address, condition}, !isReadOnly)[0];
}

void ThreadBuilder::storeGlobal(Value bits, Value address, unsigned bytes,
                                Value condition) {
  inlinePtx("@$2 st.global.u" + Twine(8 * bytes) + " [$0], $1;",
            bytes == 8 ? "l,l,b" : "l,r,b", {}, {address, bits, condition});
}

void ThreadBuilder::addGlobal(ValueRange reals, Value address,
                              Value condition) {
  bool isPair = reals.size() == 2;
  assert(!isPair || chip->hasTma);
  inlinePtx(Twine("@$1 red.relaxed.gpu.global.add") +
                (isPair ? ".v2.f32 [$0], {$2, $3};" : ".f32 [$0], $2;"),
            isPair ? "l,b,f,f" : "l,b,f", {}, join(address, condition, reals));
}

Values ThreadBuilder::loadSharedWords(Value offset) {
  return inlinePtx("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];",
                   "=r,=r,=r,=r,r,~{memory}",
                   SmallVector<Type>(4, getI32Type()), sharedAddress(offset));
}

void ThreadBuilder::storeSharedWords(ValueRange words, Value offset) {
  inlinePtx("st.shared.v4.b32 [$4], {$0, $1, $2, $3};", "r,r,r,r,r,~{memory}",
            {}, join(words, sharedAddress(offset)));
}

Values ThreadBuilder::loadMatrices(Value offset, bool transposes) {
  Type four = LLVM::LLVMStructType::getLiteral(
      getContext(), SmallVector<Type>(4, getI32Type()));
  Value matrices = NVVM::LdMatrixOp::create(
      *this, four, sharedPointer(offset), 4,
      transposes ? NVVM::MMALayout::col : NVVM::MMALayout::row,
      NVVM::LdStMatrixShapeAttr::get(getContext(), 8, 8),
      NVVM::LdStMatrixEltType::B16);
  return extractFields(*this, matrices);
}

void ThreadBuilder::storeMatrices(ValueRange matrices, Value offset,
                                  bool transposes) {
  if (!chip->hasTma) {
    assert(!transposes && "only stores by TMA transpose");
    for (auto [i, matrix] : llvm::enumerate(matrices))
      storeShared(matrix, add(shuffle(offset, add(udiv(lane, 4),
                                                  8 * static_cast<int64_t>(i))),
                              mul(urem(lane, 4), 4)));
    return;
  }
  NVVM::StMatrixOp::create(*this, sharedPointer(offset), matrices,
                           transposes ? NVVM::MMALayout::col
                                      : NVVM::MMALayout::row,
                           NVVM::LdStMatrixShapeAttr::get(getContext(), 8, 8),
                           NVVM::LdStMatrixEltType::B16);
}

Value ThreadBuilder::increment(Value counter) {
  Values old = when(eq(lane, 0), i32(0), [&]() -> Values {
    return {LLVM::AtomicRMWOp::create(*this, LLVM::AtomicBinOp::add, counter,
                                      i32(1), LLVM::AtomicOrdering::monotonic)};
  });
  return shuffle(old[0], i32(0));
}

void ThreadBuilder::initBarrier(Value offset, int64_t arrivals) {
  NVVM::MBarrierInitOp::create(*this, sharedPointer(offset), i32(arrivals),
                               Value());
}

void ThreadBuilder::waitBarrier(Value offset, Value phase) {
  // A test does not sleep by itself, and would take the other warps' turns.
  inlinePtx(chip->hasTma ? "{ .reg .pred done; retry: "
                           "mbarrier.try_wait.parity.shared::cta.b64 "
                           "done, [$0], $1; @!done bra retry; }"
                         : "{ .reg .pred done; retry: "
                           "mbarrier.test_wait.parity.shared::cta.b64 "
                           "done, [$0], $1; @done bra.uni end; nanosleep.u32 "
                           "20; bra.uni retry; end: }",
            "r,r,~{memory}", {}, {sharedAddress(offset), phase});
}

void ThreadBuilder::arrive(Value offset, int64_t lanes, bool meets) {
  inlinePtx("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", "r,b,~{memory}", {},
            {sharedAddress(offset), lanes == 1 ? eq(lane, 0) : i1(true)});
  if (meets)
    syncWarp();
}

Value ThreadBuilder::createVariable() {
  InsertionGuard guard(*this);
  setInsertionPointToStart(entry);
  Value variable = LLVM::AllocaOp::create(
      *this, LLVM::LLVMPointerType::get(getContext()), getI32Type(), i32(1));
  write(variable, i32(0));
  return variable;
}
