//===- CAPI.cpp - The C interface of the runtime --------------------------===//

#include "attn/Runtime/Kernel.h"

#include <cstdio>

using namespace attnrt;

static thread_local char lastError[8192];

void attnrt::setLastError(const char *message) noexcept {
  std::snprintf(lastError, sizeof(lastError), "%s", message);
}

template <typename T>
static T *require(T *pointer, const char *name) {
  if (!pointer)
    fail("'", name, "' is null");
  return pointer;
}

const char *attn_last_error() { return lastError; }

int attn_kernel_load(const void *cubin, size_t bytes, attn_kernel **kernel) {
  return guard([&] {
    *require(kernel, "kernel") = nullptr;
    *kernel = new attn_kernel(std::string_view(
        static_cast<const char *>(require(cubin, "cubin")), bytes));
  });
}

void attn_kernel_free(attn_kernel *kernel) { delete kernel; }

const char *attn_kernel_description(const attn_kernel *kernel) {
  return kernel ? kernel->description.json.c_str() : nullptr;
}

int attn_kernel_describe_output(const attn_kernel *kernel,
                                const attn_argument *inputs, size_t count,
                                attn_argument *output) {
  return guard([&] {
    const Description &description = require(kernel, "kernel")->description;
    const char *name = require(require(output, "output")->name, "output->name");
    Call call(description, {count ? require(inputs, "inputs") : inputs, count});
    int index = description.findParameter(name);
    if (index < 0 || !description.parameters[index].isOutput ||
        description.parameters[index].isTemporary)
      fail("'", description.name, "' has no output '", name, "'");
    *output = call.describe(index);
  });
}

void attn_kernel_limit_blocks(attn_kernel *kernel, uint32_t blocks) {
  if (kernel)
    kernel->blockLimit = blocks;
}

int attn_kernel_launch(attn_kernel *kernel, const attn_argument *arguments,
                       size_t count, void *stream) {
  return guard([&] {
    Launch(*require(kernel, "kernel"), {require(arguments, "arguments"), count})
        .run(nullptr, stream);
  });
}

int attn_launch_prepare(attn_kernel *kernel, const attn_argument *arguments,
                        size_t count, attn_launch **launch) {
  return guard([&] {
    *require(launch, "launch") = nullptr;
    *launch = new attn_launch(*require(kernel, "kernel"),
                              {require(arguments, "arguments"), count});
  });
}

int attn_launch_run(attn_launch *launch, void *const *addresses, void *stream) {
  return guard([&] { require(launch, "launch")->run(addresses, stream); });
}

void attn_launch_free(attn_launch *launch) { delete launch; }
