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

/// A byte becomes the last bits of a float, from which the rest is subtracted.
static Value widenIntegers(ThreadBuilder &b, bool isSigned, Type to,
                           Value packed, int64_t which) {
  Value bytes = isSigned ? b.xori(packed, 0x80808080) : packed;
  if (to.isF16()) {
    auto pair = VectorType::get(2, to);
    Value halves = b.permuteBytes(bytes, b.i32(0x64), 0x4140 + which * 0x0202);
    Value rest = b.i32(isSigned ? 0x64806480 : 0x64006400);
    return b.bitcast(b.getI32Type(),
                     LLVM::FSubOp::create(b, b.bitcast(pair, halves),
                                          b.bitcast(pair, rest)));
  }
  auto widen = [&](int64_t byte) {
    Value real = b.bitcast(b.getF32Type(),
                           b.permuteBytes(bytes, b.i32(0x4B00), 0x5440 + byte));
    return b.bitcast(b.getI32Type(),
                     b.fsub(real, b.f32(0x1p23F + (isSigned ? 128 : 0))));
  };
  return b.permuteBytes(widen(2 * which), widen(2 * which + 1), 0x7632);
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
  Value pairs = LLVM::PoisonOp::create(*this, VectorType::get(2, getI16Type()));
  for (int i : {0, 1})
    pairs = LLVM::InsertElementOp::create(
        *this, pairs,
        intrinsic("llvm.nvvm.ff.to." + name + "x2.rn", getI16Type(),
                  {reals[2 * i + 1], reals[2 * i]}),
        i32(i));
  return bitcast(getI32Type(), pairs);
}

Value ThreadBuilder::widenPair(Type from, Type to, Value packed,
                               int64_t which) {
  if (from.isInteger())
    return widenIntegers(*this, from.isSignedInteger(), to, packed, which);
  Value pair = LLVM::ExtractElementOp::create(
      *this, bitcast(VectorType::get(2, getI16Type()), packed), i32(which));
  Value halves = bitcast(
      getI32Type(),
      intrinsic(
          ("llvm.nvvm." + attn::getFloatName(from) + "x2.to.f16x2.rn").str(),
          VectorType::get(2, getF16Type()), pair));
  return to.isF16() ? halves
                    : pack(to, {unpack(getF16Type(), halves, 0),
                                unpack(getF16Type(), halves, 1)});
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

void ThreadBuilder::fenceAsyncProxy() {
  NVVM::FenceProxyOp::create(
      *this, NVVM::ProxyKind::async_shared,
      NVVM::SharedSpaceAttr::get(getContext(), NVVM::SharedSpace::shared_cta));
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

Values ThreadBuilder::loadMatricesTransposed(Value offset) {
  Type four = LLVM::LLVMStructType::getLiteral(
      getContext(), SmallVector<Type>(4, getI32Type()));
  Value matrices = NVVM::LdMatrixOp::create(
      *this, four, sharedPointer(offset), 4, NVVM::MMALayout::col,
      NVVM::LdStMatrixShapeAttr::get(getContext(), 8, 8),
      NVVM::LdStMatrixEltType::B16);
  return extractFields(*this, matrices);
}

void ThreadBuilder::storeMatrices(ValueRange matrices, Value offset,
                                  bool transposes) {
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
  inlinePtx(
      "{ .reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 "
      "done, [$0], $1; @!done bra retry; }",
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
