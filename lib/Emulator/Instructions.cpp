//===- Instructions.cpp - Arithmetic, warp and barrier instructions -------===//

#include "Block.h"

#include "llvm/ADT/STLExtras.h"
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

/// Loses the last bit, as the GPU's approximations may.
static float blur(float x) {
  return std::isfinite(x)
             ? std::bit_cast<float>(std::bit_cast<uint32_t>(x) & ~1U)
             : x;
}

/// Between 1/2 and 2, its error is absolute.
static float approximateLog2(float x) {
  return x > 0.5F && x < 2 ? std::trunc(std::log2(x) * 0x1p22F) * 0x1p-22F
                           : blur(std::log2(x));
}

static Handler packPair(attn_type type) {
  return [=](Block &, Words w) {
    float second = toFloat(w[0]), first = toFloat(w[1]);
    w[0] = 0;
    attnrt::writeReal(type, w, first);
    attnrt::writeReal(
        type, reinterpret_cast<char *>(w) + attnrt::getTypeBytes(type), second);
  };
}

static Handler widenPair(attn_type type) {
  return [=](Block &, Words w) {
    auto narrow = std::bit_cast<std::array<char, 8>>(w[0]);
    for (size_t i = 0; i < 2; ++i)
      attnrt::writeReal(ATTN_F16, reinterpret_cast<char *>(w) + 2 * i,
                        static_cast<float>(attnrt::readReal(type, &narrow[i])));
  };
}

static void permuteBytes(Block &block, Words w) {
  if (w[2] & 0x8888)
    block.fail("permutes bytes with their signs, which is not modelled");
  uint64_t bytes = w[1] << 32 | w[0];
  w[0] = 0;
  for (unsigned i = 0; i < 4; ++i)
    w[0] |= (bytes >> (w[2] >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
}

/// Moves 16 bytes to or from the first four words.
static void moveWords(char *memory, Words w, bool isStore) {
  for (size_t i = 0; i < 4; ++i)
    if (isStore)
      std::memcpy(memory + 4 * i, &w[i], 4);
    else
      std::memcpy(&w[i], memory + 4 * i, 4);
}

/// Gives each lane `compute(lanes, lane)`, once the whole warp is there.
template <typename Compute>
static Handler collective(Compute compute) {
  return together([=](Block &, Words *lanes) {
    uint64_t results[kLanes];
    for (unsigned lane = 0; lane < kLanes; ++lane)
      results[lane] = compute(lanes, lane);
    for (unsigned lane = 0; lane < kLanes; ++lane)
      lanes[lane][0] = results[lane];
  });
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

static Handler arriveAtNamedBarrier(bool waits) {
  return together([=](Block &block, Words *lanes) {
    block.arriveAtNamedBarrier(lanes[0][0], lanes[0][1], waits);
  });
}

/// Lane 8m + r gives the address of row r of matrix m. Lane 4r + c holds that
/// row's columns 2c and 2c + 1.
static void storeMatrices(Block &block, Words *lanes) {
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    char *row = block.writeShared({low(lanes[lane][0]), 16});
    for (size_t pair = 0; pair < 4; ++pair)
      std::memcpy(row + 4 * pair,
                  &lanes[size_t{lane} % 8 * 4 + pair][1 + lane / 8], 4);
  }
}

/// As above, but lane 4r + c holds column r of the rows 2c and 2c + 1.
static void storeMatricesTransposed(Block &block, Words *lanes) {
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    uint16_t row[8];
    for (unsigned col = 0; col < 8; ++col)
      row[col] = lanes[4 * col + lane % 8 / 2][1 + lane / 8] >> lane % 2 * 16;
    std::memcpy(block.writeShared({low(lanes[lane][0]), 16}), row, 16);
  }
}

static void loadMatrices(Block &block, Words *lanes) {
  uint32_t rows[kLanes][4];
  for (unsigned lane = 0; lane < kLanes; ++lane)
    std::memcpy(rows[lane], block.readShared({low(lanes[lane][0]), 16}), 16);
  for (unsigned lane = 0; lane < kLanes; ++lane)
    for (unsigned matrix = 0; matrix < 4; ++matrix)
      lanes[lane][matrix] = rows[8 * matrix + lane / 4][lane % 4];
}

static void loadMatricesTransposed(Block &block, Words *lanes) {
  uint16_t rows[kLanes][8];
  for (unsigned lane = 0; lane < kLanes; ++lane)
    std::memcpy(rows[lane], block.readShared({low(lanes[lane][0]), 16}), 16);
  for (unsigned lane = 0; lane < kLanes; ++lane)
    for (unsigned matrix = 0, row = lane % 4 * 2; matrix < 4;
         ++matrix, row += 8)
      lanes[lane][matrix] =
          rows[row][lane / 4] | uint32_t{rows[row + 1][lane / 4]} << 16;
}

/// From the target notes of the PTX manual.
bool attnemu::hasInstruction(const attnrt::Chip &chip, StringRef text) {
  auto isAny = [&](std::initializer_list<StringRef> parts) {
    return llvm::any_of(parts,
                        [&](StringRef part) { return text.contains(part); });
  };
  return (chip.hasWgmma || !isAny({"wgmma."})) &&
         (chip.hasSetmaxnreg || !isAny({"setmaxnreg."})) &&
         (chip.hasFp8 || !isAny({"e4m3", "e5m2"})) &&
         (chip.hasTma ||
          !isAny({"cp.async.bulk", "tensormap", "fence.proxy", "fence.acquire",
                  "fence.release", "try_wait", "expect.tx", "elect.",
                  "stmatrix", "add.v2.", "mul.rn.bf16", "griddepcontrol"}));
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
            real([](float x) { return flush(blur(std::exp2(x))); }))
      .Case("lg2.approx.f", real(approximateLog2))
      .Case("lg2.approx.ftz.f",
            real([](float x) { return approximateLog2(flush(x)); }))
      .Case("f2ll.rz",
            [](Block &, Words w) {
              float x = toFloat(w[0]);
              w[0] = x >= 0x1p63F   ? INT64_MAX
                     : x > -0x1p63F ? static_cast<int64_t>(x)
                                    : INT64_MIN;
            })
      .Case("rcp.approx.ftz.f",
            real([](float x) { return flush(blur(1 / flush(x))); }))
      .Case("sin.approx.f", real([](float x) {
              return std::trunc(std::sin(x) * 0x1p21F) * 0x1p-21F;
            }))
      .Case("cos.approx.f", real([](float x) {
              return std::trunc(std::cos(x) * 0x1p21F) * 0x1p-21F;
            }))
      .Case("sqrt.approx.f", real([](float x) { return blur(std::sqrt(x)); }))
      .Case("rsqrt.approx.f",
            real([](float x) { return blur(1 / std::sqrt(x)); }))
      .Case("div.full",
            [](Block &, Words w) {
              w[0] = toWord(blur(toFloat(w[0]) / toFloat(w[1])));
            })
      .Case("fence.proxy.async.global", [](Block &, Words) {})
      .Case("ff2f16x2.rn", packPair(ATTN_F16))
      .Case("ff2bf16x2.rn", packPair(ATTN_BF16))
      .Case("ff.to.e4m3x2.rn", packPair(ATTN_E4M3))
      .Case("ff.to.e5m2x2.rn", packPair(ATTN_E5M2))
      .Case("e4m3x2.to.f16x2.rn", widenPair(ATTN_E4M3))
      .Case("e5m2x2.to.f16x2.rn", widenPair(ATTN_E5M2))
      .Case("prmt", permuteBytes)

      .Case("ldmatrix.sync.aligned.m8n8.x4.b16.p3", together(loadMatrices))
      .Case("ldmatrix.sync.aligned.m8n8.x4.trans.b16.p3",
            together(loadMatricesTransposed))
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
      .Case("bar.warp.sync", together([](Block &, Words *) {}))
      .Case("elect.sync", together([](Block &, Words *lanes) {
              for (unsigned lane = 0; lane < kLanes; ++lane) {
                lanes[lane][0] = 0;
                lanes[lane][1] = lane == 0;
              }
            }))
      .Case("barrier.cta.sync.aligned.count", arriveAtNamedBarrier(true))
      .Case("barrier.cta.arrive.aligned.count", arriveAtNamedBarrier(false))
      .Cases({"setmaxnreg.inc.sync.aligned.u32",
              "setmaxnreg.dec.sync.aligned.u32"},
             together([](Block &block, Words *lanes) {
               block.setRegisters(static_cast<int64_t>(lanes[0][0]));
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
      .Case("stmatrix.sync.aligned.m8n8.x4.b16.p3", together(storeMatrices))
      .Case("stmatrix.sync.aligned.m8n8.x4.trans.b16.p3",
            together(storeMatricesTransposed))
      .Default(nullptr);
}

Handler attnemu::findInlinePtx(StringRef text) {
  if (text.starts_with("wgmma."))
    return findWgmmaInstruction(text);
  if (text.starts_with("mma."))
    return findWarpMma(text);
  if (text.contains("_wait.parity.shared::cta.b64 done, [$0], $1;"))
    return [](Block &block, Words w) { block.waitForBarrier(low(w[0]), w[1]); };
  if (text == "@$1 mbarrier.arrive.shared::cta.b64 _, [$0];")
    return [](Block &block, Words w) {
      if (w[1])
        block.arrive(low(w[0]));
    };
  if (text == "atom.relaxed.cta.shared.add.u32 $0, [$1], $2;")
    return [](Block &block, Words w) {
      auto *counter =
          reinterpret_cast<uint32_t *>(block.readShared({low(w[0]), 4}));
      w[0] = std::exchange(*counter, *counter + w[1]);
    };

  if (text == "mov.b32 $0, 0x7FFFFFFF; @$2 ld.acquire.gpu.global.u32 $0, [$1];")
    return together([](Block &block, Words *lanes) {
      uint32_t word = lanes[0][1] ? block.acquire(lanes[0][0]) : INT32_MAX;
      for (Words lane : std::span(lanes, kLanes))
        lane[0] = word;
    });
  if (text == "@$2 st.release.gpu.global.u32 [$0], $1;")
    return [](Block &block, Words w) {
      if (w[2])
        block.release(w[0], low(w[1]));
    };

  if (text == "cp.async.cg.shared.global.L2::128B [$0], [$1+$3], 16, $2;")
    return [](Block &block, Words w) {
      block.startCopy(low(w[0]), w[1] + w[3], low(w[2]));
    };
  if (text == "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];")
    return [](Block &block, Words w) { block.arriveAfterCopies(low(w[0])); };

  // There are no caches here, copies outlive their threads, and kernels never
  // overlap.
  if (text.starts_with("griddepcontrol.") || text.starts_with("prefetch.") ||
      text.starts_with("createpolicy.") || text == "cp.async.wait_all;" ||
      text == "fence.release.gpu;")
    return [](Block &, Words) {};
  if (text == "mul.rn.bf16x2 $0, $1, $2;" ||
      text ==
          "{.reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z;}")
    return [](Block &, Words w) {
      auto x = std::bit_cast<std::array<uint16_t, 4>>(w[0]),
           y = std::bit_cast<std::array<uint16_t, 4>>(w[1]);
      for (int i : {0, 1})
        attnrt::writeReal(ATTN_BF16, &x[i],
                          toFloat(uint64_t{x[i]} << 16) *
                              toFloat(uint64_t{y[i]} << 16));
      w[0] = std::bit_cast<uint64_t>(x);
    };
  if (text == "fence.acquire.gpu;" || text == "fence.acq_rel.gpu;")
    return
        [](Block &block, Words) { block.current->hasUnfencedAtomic = false; };
  if (text == "@$2 add.u32 $0, $0, $3;")
    return [](Block &, Words w) { w[0] += w[1] ? w[2] : 0; };
  if (text ==
      "{.reg .pred p; setp.eq.u32 p, $2, 0; @p prmt.b32 $0, $0, $3, $4;}")
    return [](Block &block, Words w) {
      if (w[1])
        return;
      w[1] = w[2];
      w[2] = w[3];
      permuteBytes(block, w);
    };
  if (text == "rcp.approx.f32 $0, $1;")
    return real([](float x) { return 1 / x; });
  if (text == "st.shared.v2.f32 [$2], {$0, $1};")
    return [](Block &block, Words w) {
      uint64_t pair = w[1] << 32 | w[0];
      std::memcpy(block.writeShared({low(w[2]), 8}), &pair, 8);
    };
  if (text.starts_with("@$1 red.relaxed.gpu.global.add."))
    return [count = text.contains(".v2.") ? 2U : 1U](Block &block, Words w) {
      if (!w[1])
        return;
      auto *sums = reinterpret_cast<float *>(
          block.accessGlobal(w[0], sizeof(float) * count, true));
      for (unsigned i = 0; i < count; ++i)
        sums[i] += flush(toFloat(w[2 + i]));
    };
  if (text == "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];")
    return [](Block &block, Words w) {
      moveWords(block.readShared({low(w[0]), 16}), w, false);
    };
  if (text == "st.shared.v4.b32 [$4], {$0, $1, $2, $3};")
    return [](Block &block, Words w) {
      moveWords(block.writeShared({low(w[4]), 16}), w, true);
    };
  if (text.ends_with("@$5 ld.global.cg.v4.f32 {$0, $1, $2, $3}, [$4];"))
    return [](Block &block, Words w) {
      char zeros[16] = {};
      moveWords(w[1] ? block.accessGlobal(w[0], 16, false) : zeros, w, false);
    };
  if (text == "@$5 st.global.v4.f32 [$4], {$0, $1, $2, $3};")
    return [](Block &block, Words w) {
      if (w[5])
        moveWords(block.accessGlobal(w[4], 16, true), w, true);
    };

  unsigned bits = 0;
  if (StringRef rest = text.split("@$2 ld.global").second;
      (rest.consume_front(".nc.u") || rest.consume_front(".u")) &&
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
        block.storeGlobal(w[0], &w[1], bits / 8);
    };
  return nullptr;
}
