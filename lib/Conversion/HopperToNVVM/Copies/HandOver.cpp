//===- HandOver.cpp - Copies registers from one consumer to the other -----===//
//
// Each row of the buffer has one word of each of a warpgroup's threads.
//
//===----------------------------------------------------------------------===//

#include "../Lowering.h"

using namespace mlir;
using namespace mlir::hopper;

/// The address of this thread's first word.
static Value locateWords(Emitter &b, Place place) {
  Value thread = b.add(b.mul(b.urem(b.warp, 4), 32), b.lane);
  return b.add(place.getBuffer(), b.mul(thread, 4));
}

static void lowerHandOver(Emitter &b, HandOverOp op) {
  Place place = b.shared.advance(op.getRing());
  place.waitUntilEmpty();
  Value address = locateWords(b, place);
  for (auto [value, result] : llvm::zip(op.getValues(), op.getResults())) {
    Values words = b.flatten(value);
    // A softmax's count of careful blocks matters only to its steps.
    words.truncate(HandOverOp::countWords(value.getType()));
    for (Value word : words)
      b.storeShared(word, std::exchange(address, b.add(address, 4 * 128)));
    b.set(result, b.get(value));
  }
  b.syncWarp();
  place.markFull(/*meets=*/false);
}

static void lowerTakeOver(Emitter &b, TakeOverOp op) {
  Place place = b.shared.advance(op.getRing());
  place.waitUntilFull();
  Value address = locateWords(b, place);
  for (Value result : op.getResults()) {
    bool isSoftmax = isa<attn::SoftmaxType>(result.getType());
    Type word = isSoftmax || getElementTypeOrSelf(result).isF32()
                    ? Type(b.getF32Type())
                    : b.getI32Type();
    Values words(HandOverOp::countWords(result.getType()));
    for (Value &each : words)
      each =
          b.loadShared(word, std::exchange(address, b.add(address, 4 * 128)));
    if (isSoftmax)
      words.push_back(b.i32(0));
    b.unflatten(result, words);
  }
  b.syncWarp();
  place.markEmpty(/*meets=*/false);
}

void hopper::addHandOver(LoweringTable &table) {
  table.add(lowerHandOver, lowerTakeOver);
}
