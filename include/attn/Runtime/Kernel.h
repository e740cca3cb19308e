//===- Kernel.h - Launches a compiled kernel --------------------*- C++ -*-===//

#ifndef ATTN_RUNTIME_KERNEL_H
#define ATTN_RUNTIME_KERNEL_H

#include "attn/Runtime/Description.h"
#include "attn/Runtime/Driver.h"

#include <atomic>
#include <map>
#include <mutex>

namespace attnrt {

/// What a tensor map is encoded from, innermost axis first. It is as large as
/// one.
struct alignas(64) TensorMapFields {
  uintptr_t address;
  uint32_t rank, elementBytes;
  uint64_t extents[5];
  /// In bytes, from the second axis on.
  uint64_t strides[4];
  uint32_t box[5];
  /// Only a sum needs to know the type.
  bool holdsFloats;
};
static_assert(sizeof(TensorMapFields) == 128);

/// The parameters of a launch, in the order of the kernel's function.
struct Parameters {
  /// `zeros` stands in for empty tensors. `counters` are zeroed words that the
  /// kernel leaves zeroed. The call's temporaries must be placed.
  Parameters(Call &call, const Description::Launch &launch, void *zeros,
             void *counters);
  static size_t countCounters(const Call &call);
  void setRun(const Description::Launch &launch, int run) {
    if (launch.runs >= 0)
      words.end()[-2] = run;
  }

  std::vector<TensorMapFields> maps;
  std::vector<uint64_t> words;
  std::vector<void *> pointers;
};

/// Zeroed words in the current context, for as long as a launch on `stream` may
/// use them. A kernel leaves them zeroed, so they can be lent again.
class CounterLoan {
public:
  CounterLoan(unsigned long long contextId, Handle stream, size_t words);
  /// The launch must be on the stream by now.
  ~CounterLoan();
  CounterLoan(const CounterLoan &) = delete;
  CounterLoan &operator=(const CounterLoan &) = delete;

  std::span<char> counters;
  /// A few bytes that nothing writes.
  void *zeros = nullptr;

private:
  struct Pool;

  Pool &pool;
  Handle stream;
  /// Marks the end of the launch, if only that gives the counters back.
  Handle event = nullptr;
};

class Kernel {
public:
  /// Without a cubin, a kernel can be described and interpreted but not
  /// launched.
  explicit Kernel(Description description, std::string cubin = {})
      : description(std::move(description)), cubin(std::move(cubin)) {}
  explicit Kernel(std::string_view cubin)
      : Kernel(Description::parse(findDescription(cubin)), std::string(cubin)) {
  }
  ~Kernel();

  struct Loaded {
    std::vector<Handle> functions;
    uint32_t blocks = 0;
  };
  /// Its code in the current context.
  const Loaded &load(int device, unsigned long long contextId);
  bool isCompiled() const { return !cubin.empty(); }

  const Description description;
  std::atomic<uint32_t> blockLimit = 0;

private:
  std::string cubin;
  std::mutex mutex;
  /// It belongs to no context, so it can be unloaded whichever are gone.
  Handle library = nullptr;
  std::map<unsigned long long, Loaded> loaded;
};

/// A kernel with its arguments checked, which can run many times.
class Launch {
public:
  Launch(Kernel &kernel, std::span<const attn_argument> arguments);

  /// `addresses` is null, or has new data for each argument. Without `replays`,
  /// the workspace must hold what they left in it before.
  void run(void *const *addresses, Handle stream, bool replays = true);

private:
  void move(void *const *addresses);

  Kernel &kernel;
  Call call;
  const bool hasWork;
  std::mutex mutex;
  /// Whether addresses have changed and are not checked yet.
  bool isMoved = false;
  /// What follows from the addresses and the context.
  int device = -1;
  /// Null unless the parameters are whole.
  void *zeros = nullptr;
  /// Only for the launches that run.
  std::vector<std::optional<Parameters>> parameters;
  std::vector<Strip> zeroed;
  std::vector<std::pair<size_t, int>> runs;
};

void setLastError(const char *message) noexcept;

/// Runs `body`, and turns an exception into a status and this thread's last
/// error.
int guard(auto body) noexcept {
  try {
    body();
    return 0;
  } catch (const std::exception &error) {
    setLastError(error.what());
    return 1;
  }
}

} // namespace attnrt

struct attn_kernel : attnrt::Kernel {
  using Kernel::Kernel;
};

struct attn_launch : attnrt::Launch {
  using Launch::Launch;
};

#endif // ATTN_RUNTIME_KERNEL_H
