//===- Counters.h - Lends zeroed counters to launches -----------*- C++ -*-===//

#ifndef ATTN_LIB_RUNTIME_COUNTERS_H
#define ATTN_LIB_RUNTIME_COUNTERS_H

#include "attn/Runtime/Driver.h"

#include <span>

namespace attnrt {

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

  class Pool;

private:
  Pool &pool;
  Handle stream;
  /// Marks the end of the launch, if only that gives the counters back.
  Handle event = nullptr;
};

/// The graph that `stream` is being captured into, or null.
Handle getCapturingGraph(Handle stream);

} // namespace attnrt

#endif // ATTN_LIB_RUNTIME_COUNTERS_H
