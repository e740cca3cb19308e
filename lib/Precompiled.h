//===- Precompiled.h - Headers that nearly every file parses ----*- C++ -*-===//
//
// Precompiling these takes a file from half a minute to a second or two.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Hopper/IR/HopperDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/DialectConversion.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"
