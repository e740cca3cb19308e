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
  if (domains.empty() || op->getResultTypes() != carried)
    return op->emitOpError(
        "needs a domain, and gives the types that it carries");
  return verifyRegion(op->getRegion(0), takes, carried);
}

LogicalResult ForallOp::verify() { return verifyLoop(*this, getDomains(), {}); }

OperandRange ForOp::getEntrySuccessorOperands(RegionSuccessor) {
  return getInits();
}

void ForOp::getSuccessorRegions(RegionBranchPoint,
                                SmallVectorImpl<RegionSuccessor> &next) {
  next.append({{&getRegion(), getCarried()}, {getOperation(), getResults()}});
}

LogicalResult ForOp::verify() {
  return verifyLoop(*this, getDomains(), getInits().getTypes());
}
