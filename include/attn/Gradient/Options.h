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

struct GradientOptions {
  /// The inputs whose gradients are wanted, and the outputs whose gradients are
  /// given. Empty means all tensors of floats.
  std::vector<std::string> inputs, outputs;
  Part part = Part::Whole;
  bool isDeterministic = false;
  /// Lets one loop compute all gradients, and add to memory those that it does
  /// not own.
  bool mergesLoops = true;
};

} // namespace mlir::attn

#endif // ATTN_GRADIENT_OPTIONS_H
