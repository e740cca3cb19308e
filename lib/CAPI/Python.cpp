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

extern "C" {

/// Hands each part of the result to `receive`. A failed compilation has no
/// "output".
ATTN_API int attnCompile(const char *text, Receiver receive,
                         const std::atomic<bool> *isCancelled) {
  return attnrt::guard([&] {
    CompileRequest request = CompileRequest::parse(text);
    request.isCancelled = isCancelled;
    CompileResult result = compile(request);
    auto send = [&](const char *key, StringRef bytes) {
      receive(key, bytes.data(), bytes.size());
    };
    send("diagnostics", result.diagnostics);
    send("description", result.description);
    for (const auto &[path, contents] : result.imports)
      send(("import " + path).c_str(), contents);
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

/// Gives "origin" if the program stores a NaN to an output. The search begins
/// at the share `start` of the parallel iterations.
ATTN_API int attnFindNan(attn_kernel *kernel, const attn_argument *arguments,
                         size_t count, double start, Receiver receive,
                         const std::atomic<bool> *isCancelled) {
  return attnrt::guard([&] {
    attnrt::Call call(kernel->description, {arguments, count});
    if (!call.complete())
      return;
    std::string origin =
        findNan(call, {.start = start, .isCancelled = isCancelled});
    receive("origin", origin.data(), origin.size());
  });
}

ATTN_API int attnMapBlocks(attn_kernel *kernel, const attn_argument *arguments,
                           size_t count, Receiver receive,
                           const std::atomic<bool> *isCancelled) {
  return attnrt::guard([&] {
    attnrt::Call call(kernel->description, {arguments, count});
    if (!call.complete())
      return;
    json::Array blocks;
    for (const MappedBlock &x : mapBlocks(call, {.isCancelled = isCancelled}))
      blocks.push_back({x.loop, x.top, x.bottom, x.left, x.right, x.isWhole});
    std::string text = llvm::formatv("{0}", json::Value(std::move(blocks)));
    receive("blocks", text.data(), text.size());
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
