//===- Instructions.cpp - Arithmetic, warp and barrier instructions -------===//

#include "Block.h"

#include "llvm/ADT/StringSwitch.h"

#include <cmath>
#include <cstring>

using namespace attnemu;

static uint32_t low(uint64_t word) { return static_cast<uint32_t>(word); }

static float flush(float x) {
  return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : x;
}

static Handler real(float (*function)(float)) {
  return [=](Block &, Words w) { w[0] = toWord(function(toFloat(w[0]))); };
}

static Handler packPair(attn_type type) {
  return [=](Block &, Words w) {
    uint16_t halves[2];
    attnrt::writeReal(type, &halves[0], toFloat(w[1]));
    attnrt::writeReal(type, &halves[1], toFloat(w[0]));
    w[0] = std::bit_cast<uint32_t>(halves);
  };
}

/// Gives each lane `compute(lanes, lane)`, once the whole warp is there.
template <typename Compute>
static Handler collective(Compute compute) {
  return [=](Block &block, Words w) {
    block.meet(w, [&](Words *lanes) {
      uint64_t results[kLanes];
      for (unsigned lane = 0; lane < kLanes; ++lane)
        results[lane] = compute(lanes, lane);
      for (unsigned lane = 0; lane < kLanes; ++lane)
        lanes[lane][0] = results[lane];
    });
  };
}

static uint32_t ballot(Words *lanes) {
  uint32_t bits = 0;
  for (unsigned lane = 0; lane < kLanes; ++lane)
    bits |= low(lanes[lane][1]) << lane;
  return bits;
}

static Handler reduce(bool isMax) {
  return collective([=](Words *lanes, unsigned) {
    auto [least, most] =
        std::ranges::minmax(std::span(lanes, kLanes), {},
                            [](Words w) { return static_cast<int32_t>(w[0]); });
    return (isMax ? most : least)[0];
  });
}

/// Something that a warp does once, when all its lanes are there.
static Handler oncePerWarp(void (*action)(Block &, Words)) {
  return [=](Block &block, Words w) {
    block.meet(w, [&](Words *) { action(block, w); });
  };
}

/// Lane 8m + r gives the address of row r of matrix m. Lane 4r + c holds that
/// row's columns 2c and 2c + 1.
static void storeMatrices(Block &block, Words w) {
  block.meet(w, [&](Words *lanes) {
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      char *row = block.writeShared({low(lanes[lane][0]), 16});
      for (size_t pair = 0; pair < 4; ++pair)
        std::memcpy(row + 4 * pair,
                    &lanes[size_t{lane} % 8 * 4 + pair][1 + lane / 8], 4);
    }
  });
}

Handler attnemu::findIntrinsic(StringRef name) {
  if (name.starts_with("cp.async.bulk."))
    return findTmaInstruction(name);
  if (name.starts_with("wgmma."))
    return findWgmmaInstruction(name);
  return llvm::StringSwitch<Handler>(name)
      .Case("read.ptx.sreg.tid.x",
            [](Block &block, Words w) { w[0] = block.current->index; })
      .Case("read.ptx.sreg.ctaid.x",
            [](Block &block, Words w) { w[0] = block.index; })
      .Case("read.ptx.sreg.nctaid.x",
            [](Block &block, Words w) { w[0] = block.launch.blocks; })
      .Case("ex2.approx.ftz.f32",
            real([](float x) { return flush(std::exp2(x)); }))
      .Case("lg2.approx.f", real([](float x) { return std::log2(x); }))
      .Case("rcp.approx.ftz.f",
            real([](float x) { return flush(1 / flush(x)); }))
      .Case("sqrt.approx.f", real([](float x) { return std::sqrt(x); }))
      .Case("rsqrt.approx.f", real([](float x) { return 1 / std::sqrt(x); }))
      .Case("ff2f16x2.rn", packPair(ATTN_F16))
      .Case("ff2bf16x2.rn", packPair(ATTN_BF16))
      .Cases({"shfl.sync.idx.i32", "shfl.sync.idx.f32"},
             collective([](Words *lanes, unsigned lane) {
               return lanes[lanes[lane][2] % kLanes][1];
             }))
      .Cases({"shfl.sync.bfly.i32", "shfl.sync.bfly.f32"},
             collective([](Words *lanes, unsigned lane) {
               return lanes[(lane ^ lanes[lane][2]) % kLanes][1];
             }))
      .Case("vote.any.sync", collective([](Words *lanes, unsigned) {
              return ballot(lanes) != 0;
            }))
      .Case("vote.ballot.sync",
            collective([](Words *lanes, unsigned) { return ballot(lanes); }))
      .Case("redux.sync.min", reduce(false))
      .Case("redux.sync.max", reduce(true))
      .Case("bar.warp.sync", oncePerWarp([](Block &, Words) {}))
      .Case("elect.sync",
            [](Block &block, Words w) {
              block.meet(w, [](Words *) {});
              w[0] = 0;
              w[1] = block.current->index % kLanes == 0;
            })
      .Case("barrier.cta.sync.aligned.count",
            oncePerWarp([](Block &block, Words w) {
              block.arriveAtNamedBarrier(w[0], w[1], true);
            }))
      .Case("barrier.cta.arrive.aligned.count",
            oncePerWarp([](Block &block, Words w) {
              block.arriveAtNamedBarrier(w[0], w[1], false);
            }))
      .Cases({"setmaxnreg.inc.sync.aligned.u32",
              "setmaxnreg.dec.sync.aligned.u32"},
             oncePerWarp([](Block &block, Words w) {
               block.setRegisters(static_cast<int64_t>(w[0]));
             }))
      .Case("nanosleep", [](Block &block, Words) { block.sleep(); })
      .Case("fence.proxy.async.shared_cta",
            [](Block &block, Words) { block.fenceAsyncProxy(); })
      .Case("mbarrier.init.shared",
            [](Block &block, Words w) { block.initBarrier(low(w[0]), w[1]); })
      .Case("mbarrier.arrive.expect.tx.scope.cta.space.cta",
            [](Block &block, Words w) {
              block.updateBarrier(low(w[0]), 1, static_cast<int64_t>(w[1]));
            })
      .Case("stmatrix.sync.aligned.m8n8.x4.b16.p3", storeMatrices)
      .Default(nullptr);
}

Handler attnemu::findInlinePtx(StringRef text) {
  if (text.starts_with("wgmma."))
    return findWgmmaInstruction(text);
  if (text.contains("mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"))
    return [](Block &block, Words w) { block.waitForBarrier(low(w[0]), w[1]); };
  if (text == "@$1 mbarrier.arrive.shared::cta.b64 _, [$0];")
    return [](Block &block, Words w) {
      block.updateBarrier(low(w[0]), static_cast<int64_t>(w[1]), 0);
    };

  unsigned bits = 0;
  if (StringRef rest = text.split("@$2 ld.global.nc.u").second;
      !rest.consumeInteger(10, bits) && rest == " $0, [$1];")
    return [=](Block &block, Words w) {
      uint64_t address = std::exchange(w[0], 0);
      if (w[1])
        std::memcpy(w, block.accessGlobal(address, bits / 8, false), bits / 8);
    };
  if (text.consume_front("@$2 st.global.u") && !text.consumeInteger(10, bits) &&
      text == " [$0], $1;")
    return [=](Block &block, Words w) {
      if (w[2])
        std::memcpy(block.accessGlobal(w[0], bits / 8, true), &w[1], bits / 8);
    };
  return nullptr;
}
