//===- Python.cpp - What the Python package calls beyond the runtime ------===//
//
// These functions are private to the package, which ships with this library.
//
//===----------------------------------------------------------------------===//

#include "attn/Dialect/Attn/IR/Schedule.h"
#include "attn/Interpreter/Interpreter.h"
#include "attn/Runtime/Kernel.h"
#include "attn/Target/Emulation.h"
#include "llvm/Support/JSON.h"

using namespace mlir;
using namespace mlir::attn;
namespace json = llvm::json;

using Receiver = void (*)(const char *key, const char *bytes, size_t size);

static CompileRequest parseRequest(StringRef text) {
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

extern "C" {

/// Hands each part of the result to `receive`. A failed compilation has no
/// "output".
ATTN_API int attnCompile(const char *text, Receiver receive,
                         const std::atomic<bool> *isCancelled) {
  return attnrt::guard([&] {
    CompileRequest request = parseRequest(text);
    request.isCancelled = isCancelled;
    CompileResult result = compile(request);
    auto send = [&](const char *key, StringRef bytes) {
      receive(key, bytes.data(), bytes.size());
    };
    send("diagnostics", result.diagnostics);
    send("description", result.description);
    send("imports", llvm::join(result.imports, StringRef("\0", 1)));
    if (result.succeeded)
      send("output", result.output);
  });
}

ATTN_API int attnLoadDescription(const char *description,
                                 attn_kernel **kernel) {
  return attnrt::guard([&] {
    *kernel = new attn_kernel(attnrt::Description::parse(description));
  });
}

ATTN_API int attnInterpret(attn_kernel *kernel, const attn_argument *arguments,
                           size_t count, Receiver receive,
                           const std::atomic<bool> *isCancelled) {
  return attnrt::guard([&] {
    attnrt::Call call(kernel->description, {arguments, count});
    if (!call.complete())
      return;
    std::string printed, warnings;
    llvm::raw_string_ostream out(printed), warn(warnings);
    interpret(call,
              {.isCancelled = isCancelled, .out = &out, .warnings = &warn});
    receive("printed", printed.data(), printed.size());
    receive("warnings", warnings.data(), warnings.size());
  });
}

ATTN_API int attnEmulateKernel(attn_kernel *kernel,
                               const attn_argument *arguments, size_t count,
                               const char *llvmIr, uint64_t seed) {
  return attnrt::guard([&] {
    attnrt::Call call(kernel->description, {arguments, count});
    if (call.complete())
      emulate(call, llvmIr, kernel->blockLimit, seed);
  });
}

/// Gives JSON with the heights that a tile of queries can have. Each comes with
/// the most columns of the queries, of their sums, and bytes of an element.
ATTN_API int attnListTileHeights(const char *arch, Receiver receive,
                                 const std::atomic<bool> *) {
  return attnrt::guard([&] {
    const attnrt::Chip &chip = attnrt::Target::parse(arch).getChip();
    constexpr int kAny = INT32_MAX, kBesideSums = 96;
    json::Array heights;
    // A short tile spares the softmax its padding, but holds the queries in
    // registers.
    for (int rows : {8, 16})
      heights.push_back({rows, chip.widestDot / 2, kAny, 2});
    heights.push_back({kConsumerRows, kAny, kAny, kAny});
    for (int consumers = 2; consumers <= chip.mostConsumers; ++consumers) {
      int cols = 2 * (chip.getConsumerRegisters(consumers) - kBesideSums);
      heights.push_back(
          {consumers * kConsumerRows, kAny, std::min(cols, chip.widestDot), 2});
    }
    std::string text = llvm::formatv("{0}", json::Value(std::move(heights)));
    receive("heights", text.data(), text.size());
  });
}

} // extern "C"
