//===- OpenOps.cpp - Verifiers of the open form ---------------------------===//

#include "attn/Dialect/Attn/IR/AttnDialect.h"

using namespace mlir;
using namespace mlir::attn;

bool attn::hasOpenOps(KernelOp kernel) {
  return containsOp<DomainOp, SpanOp, ShiftOp, EndsOp, DetachOp, AnywhereOp>(
      kernel);
}

int64_t attn::getOpenSize(const Schedule &schedule, OpenSize size) {
  return size == OpenSize::Rows    ? schedule.getRows()
         : size == OpenSize::Width ? schedule.width
                                   : schedule.block;
}

Block *attn::createLoopBody(OpBuilder &b, Operation *loop) {
  Block *body = b.createBlock(&loop->getRegion(0));
  for (Type type : loop->getOperandTypes())
    body->addArgument(isa<DomainType>(type) ? cast<DomainType>(type).getItem()
                                            : type,
                      loop->getLoc());
  return body;
}

static LogicalResult verifyLoop(Operation *op, ValueRange domains,
                                TypeRange carried) {
  auto takes = llvm::map_to_vector(domains.getTypes(), [](Type type) {
    return cast<DomainType>(type).getItem();
  });
  llvm::append_range(takes, carried);
  Block &body = op->getRegion(0).front();
  auto yield = body.empty() ? YieldOp() : dyn_cast<YieldOp>(body.back());
  if (domains.empty() || !yield ||
      body.getArgumentTypes() != TypeRange(takes) ||
      yield.getOperandTypes() != carried || op->getResultTypes() != carried)
    return op->emitOpError("needs a domain, and a body that takes (")
           << takes << ") and yields (" << carried << ")";
  return success();
}

LogicalResult ForallOp::verify() { return verifyLoop(*this, getDomains(), {}); }

LogicalResult ForOp::verify() {
  return verifyLoop(*this, getDomains(), getInits().getTypes());
}
