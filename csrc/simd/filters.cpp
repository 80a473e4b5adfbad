// Filters become marks on tokens and one cutoff per position.
//
// A thinned sample of a position's logits says roughly where its cutoff is. One pass collects the
// logits near there, and the exact cutoff is selected among those. If it proves to lie elsewhere,
// the band is widened and the pass repeated, so the sample decides the speed and never the result.
#include "census.h"
#include "kernels.h"
#include "quickselect.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

constexpr int kMaxSample = 2048;
constexpr int kMinThinning = 15;
constexpr double kWidening = 6;

class CutoffSearch {
 public:
  // `scratch` has room for two padded copies of the logits. Only what is collected gets touched.
  CutoffSearch(const Softmax& softmax, float* scratch)
      : softmax_(softmax),
        collected_(scratch),
        work_(scratch + softmax.logits.vocab() + kScratchSlack),
        // Odd, so that it does not fall in step with a vocabulary laid out in blocks.
        thinning_(max<int64_t>(softmax.logits.vocab() / kMaxSample + 1, kMinThinning) | 1),
        sample_(take_sample()) {}

  // The cutoff of top_k, and then of top_p among the tokens that are left.
  float top_k(int k, float top_p) {
    const double rank = static_cast<double>(k) / thinning_;
    for (double slack = 3 * __builtin_sqrt(rank) + 3;; slack *= kWidening) {
      const float floor = sample_at_rank(rank + slack);
      List list = collect(floor, kInfinity, kByCount).list;
      if (list.size < k && floor > -FLT_MAX) {
        continue;
      }
      const float cutoff = highest_reaching(list, k, kByCount, work_);
      if (top_p == 1) {
        return cutoff;
      }
      list = list.filter([=](Floats x) { return x >= cutoff; }, list.values);
      return by_weight([&](auto weight) {
        return highest_reaching(list, top_p * measure_all(list, weight), weight, work_);
      });
    }
  }

  float top_p(float share) {
    return by_weight([&](auto weight) {
      // The head is too few tokens for a sample to see, so place the cutoff by the tail's mass.
      const double target = share * softmax_.mass;
      const double sampled_tail = (softmax_.mass - target) / thinning_;
      double rank = 0, slack = 4;
      if (sample_.size) {
        const float guess =
            highest_reaching(sample_, measure_all(sample_, weight) - sampled_tail, weight, work_);
        rank = measure_around(sample_, guess, kByCount).above + 1;
        // The tail counts as this many tokens of the guess's weight, and varies by the root of it.
        const double tokens = sampled_tail / max(softmax_.weigher.weight(guess), FLT_MIN);
        slack += 1.5 * __builtin_sqrt(min<double>(tokens, sample_.size));
      }

      for (;; slack *= kWidening) {
        const float floor = sample_at_rank(rank + slack);
        const Band band = collect(floor, sample_at_rank(rank - slack), weight);
        const double missing = target - band.measure_above;
        if (missing > 0 && (floor == -FLT_MAX || measure_all(band.list, weight) >= missing)) {
          return band.list.size ? highest_reaching(band.list, missing, weight, work_) : floor;
        }
      }
    });
  }

 private:
  struct Band {
    List list;
    double measure_above;
  };

  template <typename Body>
  float by_weight(Body body) const {
    return softmax_.weigher.with_function(
        [&](auto weigh) { return body([=](Floats x) { return weigh(x).weight; }); });
  }

  List take_sample() {
    float* end = sample_values_;
    for (int64_t id = thinning_ / 2; id < softmax_.logits.vocab(); id += thinning_) {
      *end++ = softmax_.logits.at(id);
    }
    return List(sample_values_, end)
        .filter([](Floats x) { return x > -kInfinity; }, sample_values_);
  }

  // Beyond either end of the sample there is no bound.
  float sample_at_rank(double rank) const {
    return rank > sample_.size ? -FLT_MAX
           : rank < 1          ? kInfinity
                               : highest_reaching(sample_, rank, kByCount, work_);
  }

  // Lists the logits from floor to ceiling, and measures those above.
  template <typename Measure>
  Band collect(float floor, float ceiling, Measure measure) const {
    float* end = collected_;
    double above = 0;
    for (int tile = 0; tile < softmax_.logits.tiles(); ++tile) {
      float* start = end;
      end = softmax_.logits.visit(tile, [=](const auto* values, int length) {
        return append_if(values, length, [=](Floats x) { return x >= floor; }, start);
      });
      if (ceiling < kInfinity) {
        const List found(start, end);
        above += measure_around(found, ceiling, measure).above;
        end = start +
              found.filter([=](Floats x) { return (x <= ceiling) & (x >= floor); }, start).size;
      }
    }
    return {List(collected_, end), above};
  }

  const Softmax& softmax_;
  float *collected_, *work_;
  int64_t thinning_;
  float sample_values_[kMaxSample + 2 * kLanes];
  List sample_;
};

// The lowest logit whose probability is at least min_p times the best one's.
float min_p_cutoff(const Scoring& settings, const Softmax& softmax) {
  if (settings.min_p == 1) {
    return softmax.peak;
  }
  const double drop =
      (softmax.temperature > 0 ? softmax.temperature : 1) * __builtin_log(settings.min_p);
  if (!settings.softcap) {
    return softmax.peak + drop;
  }
  const double cap = settings.softcap;
  return cap * __builtin_atanh(max(__builtin_tanh(softmax.peak / cap) + drop / cap, -1.0));
}

// The cutoff of top_k and top_p. It leaves the softmax with its peak.
float rank_cutoff(const Scoring& settings, Softmax& softmax, float* scratch) {
  if (settings.top_k || settings.top_p == 1) {
    softmax.scan<false>();
    const bool ranks = settings.top_k && softmax.is_usable();
    return ranks ? CutoffSearch(softmax, scratch).top_k(settings.top_k, settings.top_p)
                 : -kInfinity;
  }

  // A small vocabulary repays no census, and its scratch would not hold one.
  const Logits& logits = softmax.logits;
  if (logits.plain_bfloats() && logits.vocab() >= Census::kPatterns / 2) {
    Census census(logits.plain_bfloats(), logits.vocab(), scratch);
    softmax.weigher.set_peak(softmax.peak = census.peak());
    return softmax.is_usable() ? census.top_p(softmax.weigher, settings.top_p) : -kInfinity;
  }
  softmax.scan();
  return softmax.is_usable() ? CutoffSearch(softmax, scratch).top_p(settings.top_p) : -kInfinity;
}

float cutoff_of(const Scoring& settings, Softmax softmax, float* scratch) {
  const float cutoff = rank_cutoff(settings, softmax, scratch);
  if (!softmax.is_usable()) {
    return -kInfinity;
  }
  return min(settings.min_p ? max(cutoff, min_p_cutoff(settings, softmax)) : cutoff, softmax.peak);
}

void mark(uint32_t* marks, int vocab, Values ids, int64_t count, Mark kind) {
  for (int64_t i = 0; i < count; ++i) {
    const int64_t id = ids.integer(i);
    if (id >= 0 && id < vocab) {
      marks[id / kMarksPerWord] |= static_cast<uint32_t>(kind) << id % kMarksPerWord * 2;
    }
  }
}

}  // namespace

void mark_tokens(const Task& task) {
  const int vocab = settings_of<Scoring>(task).vocab;
  const Tensor &recent = task.inputs[0], &suppressed = task.inputs[1];
  for (int64_t row = task.begin; row < task.end; ++row) {
    uint32_t* marks = row_of<uint32_t>(task.outputs[0], row);
    __builtin_memset(marks, 0, columns(task.outputs[0]) * sizeof(uint32_t));
    mark(marks, vocab, Values(recent, row), columns(recent), kRepeated);
    mark(marks, vocab, Values(suppressed), suppressed.size, kSuppressed);
  }
}

void find_cutoff(const Task& task) {
  const auto settings = settings_of<Scoring>(task);
  for (int64_t position = task.begin; position < task.end; ++position) {
    element<float>(task.outputs[0], position) =
        cutoff_of(settings, Softmax(task, position), static_cast<float*>(task.scratch));
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
