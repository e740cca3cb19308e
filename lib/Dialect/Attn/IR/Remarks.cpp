//===- Remarks.cpp - Tells a user what is slow ----------------------------===//

#include "attn/Dialect/Attn/IR/Remarks.h"

#include "attn/Dialect/Attn/IR/AttnDialect.h"

using namespace mlir;
using namespace mlir::attn;

InFlightDiagnostic attn::emitRemark(Location loc, Cost cost) {
  InFlightDiagnostic diagnostic = mlir::emitRemark(loc);
  setCost(*diagnostic.getUnderlyingDiagnostic(), cost);
  return diagnostic;
}

void attn::setCost(Diagnostic &diagnostic, Cost cost) {
  diagnostic.getMetadata().clear();
  diagnostic.getMetadata().emplace_back(static_cast<int64_t>(cost));
}

Cost attn::getCost(Diagnostic &diagnostic) {
  return diagnostic.getMetadata().empty()
             ? Cost::Fraction
             : static_cast<Cost>(diagnostic.getMetadata()[0].getAsInteger());
}

std::string attn::nameValue(Value value, StringRef otherwise) {
  if (auto name = value.getLoc()->findInstanceOf<NameLoc>())
    return "'" + name.getName().str() + "'";
  Operation *op = value.getDefiningOp();
  return isa_and_nonnull<CastOpInterface, TransposeOp, BroadcastOp>(op)
             ? nameValue(op->getOperand(0), otherwise)
             : otherwise.str();
}
