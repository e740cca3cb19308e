//===- Options.h - Which gradients to derive, and how -----------*- C++ -*-===//

#ifndef ATTN_GRADIENT_OPTIONS_H
#define ATTN_GRADIENT_OPTIONS_H

#include <cstdint>
#include <string>
#include <vector>

namespace mlir::attn {

/// Which kernels a derived program has.
enum class Part : uint8_t {
  /// Both of the below, with what is saved as temporaries.
  Whole,
  /// The forward pass, with further outputs for what it saves.
  Forward,
  /// The backward pass, which takes those and the outputs that it needs.
  Backward
};

/// How the sums of one loop share its dots. Each falls back on the next, where
/// it does not apply.
enum class Sharing : uint8_t {
  /// One loop computes all sums, and adds to memory those that it does not own.
  Add,
  /// One loop computes all sums that it owns, even if they take two warpgroups.
  /// It keeps for the other sums a tile that is expensive to compute again.
  Keep,
  /// Each loop computes as many sums as fit one warpgroup. The one that
  /// computes
  /// such a tile keeps it.
  KeepApart,
  /// The same, but nothing is kept.
  None
};

struct GradientOptions {
  /// The inputs whose gradients are wanted, and the outputs whose gradients are
  /// given. Empty means all tensors of floats.
  std::vector<std::string> inputs, outputs;
  Part part = Part::Whole;
  bool isDeterministic = false;
  Sharing sharing = Sharing::Add;
  /// The most memory that kept tiles may take.
  int64_t workspaceBytes = int64_t{512} << 20;
};

} // namespace mlir::attn

#endif // ATTN_GRADIENT_OPTIONS_H
