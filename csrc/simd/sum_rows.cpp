// Weighted sums of a few rows of a table. Each sum is added in the order of its picks.
#include "contract.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

// The positions move through the table together, a stretch at a time. While a stretch is in the
// last-level cache, all the positions that picked a row of it share one read from memory.
constexpr int64_t kStretchBytes = 4 << 20;
constexpr int kPositionsTogether = 256;

class Table {
 public:
  explicit Table(const Tensor& tensor)
      : tensor_(tensor), bytes_(kTypeBytes[static_cast<int>(tensor.type)]) {}

  int64_t rows() const { return tensor_.shape[0]; }
  int64_t row_bytes() const { return columns(tensor_) * bytes_; }

  const char* start(int64_t id) const {
    return static_cast<const char*>(tensor_.data) + id * tensor_.strides[0] * bytes_;
  }

  // In place, unless its elements lie apart.
  const char* row(int64_t id, void* scratch) const {
    if (tensor_.strides[1] == 1) {
      return start(id);
    }
    char* copy = static_cast<char*>(scratch);
    for (int64_t i = 0; i < columns(tensor_); ++i) {
      __builtin_memcpy(copy + i * bytes_, start(id) + i * tensor_.strides[1] * bytes_, bytes_);
    }
    return copy;
  }

 private:
  const Tensor& tensor_;
  int bytes_;
};

struct Pick {
  int64_t id;
  float weight;
  float* sums;
};

// Calls add(pick, its row, the row that comes next) for each pick. The next is worth prefetching.
template <typename Call, typename Add>
void for_each_pick(const Call& call, Add add) {
  const Table table(call.table.tensor);
  const int64_t stretch = kStretchBytes / table.row_bytes() + 1;
  Pick waiting{-1, 0, nullptr};
  const auto replace_waiting = [&](Pick next) {
    if (waiting.sums) {
      add(waiting, table.row(waiting.id, call.scratch), table.start(next.id));
    }
    waiting = next;
  };
  __builtin_memset(call.sums.template at<float>(call.begin), 0,
                   (call.end - call.begin) * call.sums.length * sizeof(float));

  for (int64_t first = call.begin; first < call.end; first += kPositionsTogether) {
    int done[kPositionsTogether] = {};
    for (int64_t end = stretch; end - stretch < table.rows(); end += stretch) {
      for (int64_t position = first; position < min(first + kPositionsTogether, call.end);
           ++position) {
        const int32_t* ids = call.ids.template at<int32_t>(position);
        const int count =
            min<int64_t>(*call.counts.template at<int32_t>(position), call.ids.length);
        for (int& i = done[position - first]; i < count && ids[i] < min(end, table.rows()); ++i) {
          if (ids[i] >= 0) {
            replace_waiting({ids[i], call.weights.template at<float>(position)[i],
                             call.sums.template at<float>(position)});
          }
        }
      }
    }
  }
  replace_waiting({0, 0, nullptr});
}

template <typename T>
void add_row(Pick pick, const char* bytes, const char* next, int64_t dim) {
  constexpr int kLine = 64 / sizeof(T);
  const T* row = reinterpret_cast<const T*>(bytes);
  const Floats weight = splat(pick.weight);
  int64_t i = 0;
  for (; i + kLine <= dim; i += kLine) {
    __builtin_prefetch(next + i * sizeof(T), 0, 2);
    for (int j = 0; j < kLine; j += kLanes) {
      store(pick.sums + i + j,
            fma(load_floats(row + i + j), weight, load_floats(pick.sums + i + j)));
    }
  }
  for (; i < dim; ++i) {
    pick.sums[i] += to_float(row[i]) * pick.weight;
  }
}

// The levels of the columns from `first`, which is a multiple of kLanes. The lowest bits come
// first.
template <int kBits>
ALWAYS_INLINE Floats load_levels(const char* row, int64_t first) {
  if constexpr (kBits == 8) {
    return __builtin_convertvector(load_bytes(row + first), Floats);
  }
  Words shifts, words = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    shifts[lane] = lane % 8 * 4;
  }
  if constexpr (kLanes == 4) {
    words += load<uint16_t>(row + first / 2);
  } else {
    for (int lane = 0; lane < kLanes; ++lane) {
      words[lane] = load<uint32_t>(row + first / 2 + lane / 8 * 4);
    }
  }
  return __builtin_convertvector(bit_cast<Ints>(words >> shifts & 15), Floats);
}

template <int kBits>
void add_quantized_row(const SumQuantizedRowsCall& call, int group_size, Pick pick, const char* row,
                       const char* next) {
  constexpr int kSmallestGroup = 32;
  const int64_t groups = call.sums.length / group_size;
  float scale_buffer[Values::kChunk], bias_buffer[Values::kChunk];
  for (int64_t start = 0, column = 0; start < groups; start += Values::kChunk) {
    const int count = min<int64_t>(Values::kChunk, groups - start);
    const float* scales = call.scales[0].floats(pick.id * groups + start, count, scale_buffer);
    const float* biases = call.biases[0].floats(pick.id * groups + start, count, bias_buffer);
    for (int group = 0; group < count; ++group) {
      const Floats scale = splat(scales[group] * pick.weight);
      const Floats bias = splat(biases[group] * pick.weight);
      for (const int64_t end = column + group_size; column < end; column += kSmallestGroup) {
        __builtin_prefetch(next + column * kBits / 8, 0, 2);
        for (int64_t i = column; i < column + kSmallestGroup; i += kLanes) {
          store(pick.sums + i,
                load_floats(pick.sums + i) + fma(load_levels<kBits>(row, i), scale, bias));
        }
      }
    }
  }
}

}  // namespace

void sum_rows(const SumRowsCall& call) {
  const Type type = call.table.tensor.type;
  const auto add = type == Type::kBfloat16  ? add_row<Bfloat>
                   : type == Type::kFloat16 ? add_row<Half>
                                            : add_row<float>;
  for_each_pick(call, [&](Pick pick, const char* row, const char* next) {
    add(pick, row, next, call.sums.length);
  });
}

void sum_quantized_rows(const SumQuantizedRowsCall& call) {
  const Packing packing = call.settings(0);
  const auto add = packing.bits == 4 ? add_quantized_row<4> : add_quantized_row<8>;
  for_each_pick(call, [&](Pick pick, const char* row, const char* next) {
    add(call, packing.group_size, pick, row, next);
  });
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
