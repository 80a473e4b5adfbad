// top_p for bfloat16 logits, by counting how often each of their 65536 values occurs. It takes the
// same time however many tokens the nucleus holds.
#pragma once

#include "weigher.h"

namespace mlx_commit::MLX_COMMIT_ISA {

class Census {
 public:
  static constexpr int kPatterns = 1 << 16;

  // `scratch` has room for kPatterns floats.
  Census(const Bfloat* logits, int64_t vocab, float* scratch)
      : bins_(reinterpret_cast<uint32_t*>(scratch)) {
    uint32_t* counts = bins_;
    __builtin_memset(counts, 0, kPatterns * sizeof(uint32_t));
    int64_t id = 0;
    for (; id + 2 * kLanes <= vocab; id += 2 * kLanes) {
      prefetch_next_tile(logits + id);
#pragma GCC unroll 32
      for (int i = 0; i < 2 * kLanes; ++i) {
        ++counts[logits[id + i].bits];
      }
    }
    for (; id < vocab; ++id) {
      ++counts[logits[id].bits];
    }
    for (int block = 0; block < kBlocks; ++block) {
      Ints seen = {};
      for (int i = 0; i < kBlock; i += kLanes) {
        seen |= load<Ints>(counts + block * kBlock + i);
      }
      block_masses_[block] = any(seen != 0);
    }
  }

  // The highest value, which may or may not be NaN if one of the logits is.
  float peak() const {
    int rank = 0;
    while (!block_masses_[pattern_at(rank) / kBlock]) {
      rank += kBlock;
    }
    while (!bins_[pattern_at(rank)]) {
      ++rank;
    }
    return to_float(Bfloat{pattern_at(rank)});
  }

  // The cutoff. This turns the counts into masses, so it comes last.
  float top_p(const Weigher& weigher, float share) {
    double missing = share * weigher.with_function([&](auto weigh) { return weigh_bins(weigh); });
    for (int rank = 0; rank < kPatterns;) {
      const uint16_t pattern = pattern_at(rank);
      if (rank % kBlock == 0 && block_masses_[pattern / kBlock] < missing) {
        missing -= block_masses_[pattern / kBlock];
        rank += kBlock;
      } else if ((missing -= bit_cast<float>(bins_[pattern])) <= 0) {
        return to_float(Bfloat{pattern});
      } else {
        ++rank;
      }
    }
    return -kInfinity;
  }

 private:
  static constexpr int kBlocks = kPatterns / kBlock;

  // From the highest value down: positive patterns in reverse, then negative ones in order.
  static uint16_t pattern_at(int rank) {
    return rank < kPatterns / 2 ? kPatterns / 2 - 1 - rank : rank;
  }

  template <typename Weigh>
  double weigh_bins(Weigh weigh) {
    Words lanes;
    for (int lane = 0; lane < kLanes; ++lane) {
      lanes[lane] = lane;
    }
    double total = 0;
    for (int block = 0; block < kBlocks; ++block) {
      if (!block_masses_[block]) {
        continue;
      }
      Floats sum = {};
      for (int pattern = block * kBlock; pattern < (block + 1) * kBlock; pattern += kLanes) {
        const Ints count = load<Ints>(bins_ + pattern);
        const Floats weight =
            weigh(bit_cast<Floats>((lanes + static_cast<uint32_t>(pattern)) << 16)).weight;
        const Floats mass = zero_unless(count > 0, weight * __builtin_convertvector(count, Floats));
        store(bins_ + pattern, mass);
        sum += mass;
      }
      total += block_masses_[block] = reduce_sum(sum);
    }
    return total;
  }

  uint32_t* bins_;
  float block_masses_[kBlocks];  // 1 for a block with any count, until it is weighed
};

}  // namespace mlx_commit::MLX_COMMIT_ISA
