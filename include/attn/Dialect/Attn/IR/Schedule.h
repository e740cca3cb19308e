//===- Schedule.h - The choices that do not change a result -----*- C++ -*-===//

#ifndef ATTN_DIALECT_ATTN_IR_SCHEDULE_H
#define ATTN_DIALECT_ATTN_IR_SCHEDULE_H

#include "llvm/ADT/Hashing.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

namespace mlir {
class Operation;
} // namespace mlir

namespace mlir::attn {

/// The rows of a tile that one consumer holds at once.
constexpr int kConsumerRows = 64;

/// How a program maps to the GPU. docs/performance.md describes each option.
struct Schedule {
  bool operator==(const Schedule &) const = default;

  /// Overrides the options that `text` names, as in "block=64,stages=3".
  llvm::Error apply(llvm::StringRef text);
  /// Every option, in the form that `apply` reads.
  std::string str() const;
  /// The schedule of the kernel that is or holds `op`.
  static Schedule of(Operation *op);

  int getRows() const { return kConsumerRows * (sideBySide ? 1 : consumers); }

  int consumers = 2;
  int block = 128;
  int width = 128;
  int stages = 2;
  int tileStages = 1;
  int storeCols = 64;
  int skip = 1;
  int rotate = 1;
  int pingPong = 1;
  int overlap = 0;
  int guard = 1;
  int sideBySide = 0;
  int gatherer = 0;
  int paired = 0;
  int residents = 1;
  int prepare = 0;
};

inline llvm::hash_code hash_value(const Schedule &schedule) {
  return llvm::hash_value(schedule.str());
}

} // namespace mlir::attn

#endif // ATTN_DIALECT_ATTN_IR_SCHEDULE_H
