//===- Remarks.h - Tells a user what is slow --------------------*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_IR_REMARKS_H
#define ATTN_DIALECT_ATTN_IR_REMARKS_H

#include "mlir/IR/Diagnostics.h"
#include "mlir/IR/Value.h"

namespace mlir::attn {

/// What the cause of a remark costs. The compiler prints the costliest first.
enum class Cost : uint8_t {
  /// It costs little, or the user can do nothing about it. Only `--explain`
  /// prints it.
  Slight,
  /// A part of the kernel's time.
  Fraction,
  /// As much as all the rest of the kernel, or more.
  Multiple,
  /// It grows faster with the call's sizes than the rest does.
  Asymptotic
};

InFlightDiagnostic emitRemark(Location loc, Cost cost);
/// A remark that states no cost counts as a fraction.
Cost getCost(Diagnostic &diagnostic);
void setCost(Diagnostic &diagnostic, Cost cost);

/// The user's variable that `value` is, or is computed for, in quotes.
std::string nameValue(Value value, StringRef otherwise = "this tile");

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_IR_REMARKS_H
