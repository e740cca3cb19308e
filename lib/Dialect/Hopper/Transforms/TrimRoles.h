//===- TrimRoles.h - Tidies the roles that hold tiles -----------*- C++ -*-===//

#ifndef ATTN_LIB_DIALECT_HOPPER_TRANSFORMS_TRIMROLES_H
#define ATTN_LIB_DIALECT_HOPPER_TRANSFORMS_TRIMROLES_H

#include "attn/Dialect/Hopper/IR/HopperDialect.h"

namespace mlir::hopper {

/// Fits a role that has just got its share of the program to what it runs.
void trimRole(RoleOp role);

} // namespace mlir::hopper

#endif // ATTN_LIB_DIALECT_HOPPER_TRANSFORMS_TRIMROLES_H
