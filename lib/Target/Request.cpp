//===- Request.cpp - Reads the requests of the Python package -------------===//

#include "attn/Runtime/Element.h"
#include "attn/Target/Compiler.h"
#include "llvm/Support/JSON.h"

using namespace mlir;
using namespace mlir::attn;

CompileRequest CompileRequest::parse(StringRef text) {
  namespace json = llvm::json;
  CompileRequest request;
  int stage = 0;
  llvm::Expected<json::Value> value = json::parse(text);
  if (!value)
    attnrt::fail(toString(value.takeError()));
  json::Path::Root root;
  json::ObjectMapper fields(*value, root);
  if (!fields || !fields.map("path", request.path) ||
      !fields.map("text", request.text) ||
      !fields.map("kernel", request.kernel) ||
      !fields.map("files", request.files) ||
      !fields.map("defines", request.defines) ||
      !fields.map("schedule", request.schedule) ||
      !fields.map("tuning", request.tuning) || !fields.map("stage", stage) ||
      !fields.map("arch", request.arch) ||
      !fields.mapOptional("device", request.device))
    attnrt::fail(toString(root.getError()));
  request.stage = static_cast<Stage>(stage);
  if (const json::Value *gradient = value->getAsObject()->get("gradient");
      gradient && gradient->getAsObject()) {
    GradientOptions &options = request.gradient.emplace();
    json::ObjectMapper own(*gradient, root);
    int part = 0;
    if (!own.map("inputs", options.inputs) ||
        !own.map("outputs", options.outputs) || !own.map("part", part) ||
        !own.map("deterministic", options.isDeterministic) ||
        !own.mapOptional("workspace_bytes", options.workspaceBytes))
      attnrt::fail(toString(root.getError()));
    options.part = static_cast<Part>(part);
    if (options.part == Part::Forward)
      options.sharing = Sharing::None;
  }
  return request;
}
