//===- Opt.cpp - attn-opt, which runs passes on IR ------------------------===//

#include "attn/Target/Pipeline.h"
#include "attn/Tools/Tools.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"

int attnOptMain(int argc, char **argv) {
  mlir::DialectRegistry registry;
  mlir::attn::registerDialects(registry);
  mlir::attn::registerPasses();
  return mlir::asMainReturnCode(mlir::MlirOptMain(
      argc, argv, "Runs passes on the attn and hopper dialects\n", registry));
}
