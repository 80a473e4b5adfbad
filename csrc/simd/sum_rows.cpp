// Weighted sums of a few rows of a table. Each sum is added in the order of its picks.
#include <type_traits>

#include "contract.h"

namespace mlx_commit::MLX_COMMIT_ISA {
namespace {

// The positions move through the table together, a stretch at a time. While a stretch is in the
// last-level cache, all the positions that picked a row of it share one read from memory.
constexpr int64_t kStretchBytes = 8 << 20;
constexpr int kPositionsTogether = 256;
// Rows that are added in one pass over a sum. The order of the additions stays the same.
constexpr int kBatch = 4;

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

// Picks of one position.
struct Batch {
  float* sums = nullptr;
  int size = 0;
  int64_t ids[kBatch] = {}, next_ids[kBatch];
  float weights[kBatch];
  const char *rows[kBatch], *next_rows[kBatch];  // the next are worth prefetching
};

// Calls add(batch, its size as a constant) for all the picks.
template <typename Call, typename Add>
void for_each_batch(const Call& call, Add add) {
  const Table table(call.table.tensor);
  const int64_t stretch = kStretchBytes / table.row_bytes() + 1;
  Batch waiting;
  const auto replace_waiting = [&](const Batch& next) {
    for (int i = 0; i < kBatch; ++i) {
      char* scratch = static_cast<char*>(call.scratch) + i * table.row_bytes();
      waiting.rows[i] = table.row(waiting.ids[i], scratch);
      waiting.next_rows[i] = table.start(waiting.next_ids[i] = next.ids[i]);
    }
    [&]<int... kSize>(std::integer_sequence<int, kSize...>) {
      ((waiting.size == kSize + 1 ? add(waiting, std::integral_constant<int, kSize + 1>{})
                                  : void()),
       ...);
    }(std::make_integer_sequence<int, kBatch>{});
    waiting = next;
  };
  __builtin_memset(call.sums.template at<float>(call.begin), 0,
                   (call.end - call.begin) * call.sums.length * sizeof(float));

  for (int64_t first = call.begin; first < call.end; first += kPositionsTogether) {
    int done[kPositionsTogether] = {};
    for (int64_t start = 0; start < table.rows(); start += stretch) {
      const int64_t end = min(start + stretch, table.rows());
      for (int64_t position = first; position < min(first + kPositionsTogether, call.end);
           ++position) {
        const int32_t* ids = call.ids.template at<int32_t>(position);
        const int count =
            min<int64_t>(*call.counts.template at<int32_t>(position), call.ids.length);
        for (int& i = done[position - first]; i < count && ids[i] < end;) {
          Batch batch{call.sums.template at<float>(position)};
          for (; batch.size < kBatch && i < count && ids[i] < end; ++i) {
            batch.ids[batch.size] = max(ids[i], 0);
            batch.weights[batch.size] = call.weights.template at<float>(position)[i];
            batch.size += ids[i] >= 0;
          }
          replace_waiting(batch);
        }
      }
    }
  }
  replace_waiting({});
}

template <typename T, int kSize>
void add_rows(const Batch batch, int64_t dim) {
  constexpr int kLine = 64 / sizeof(T);
  const auto row = [&](int pick) { return reinterpret_cast<const T*>(batch.rows[pick]); };
  int64_t first = 0;
  for (; first + kLine <= dim; first += kLine) {
#pragma GCC unroll 4
    for (const char* next : batch.next_rows) {
      __builtin_prefetch(next + first * sizeof(T), 0, 2);
    }
#pragma GCC unroll 8
    for (int64_t i = first; i < first + kLine; i += kLanes) {
      Floats sum = load_floats(batch.sums + i);
#pragma GCC unroll 4
      for (int pick = 0; pick < kSize; ++pick) {
        sum = fma(load_floats(row(pick) + i), splat(batch.weights[pick]), sum);
      }
      store(batch.sums + i, sum);
    }
  }
  for (; first < dim; ++first) {
    for (int pick = 0; pick < kSize; ++pick) {
      batch.sums[first] += to_float(row(pick)[first]) * batch.weights[pick];
    }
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

template <int kBits, int kSize>
void add_quantized_rows(const SumQuantizedRowsCall& call, int group_size, const Batch batch) {
  constexpr int kSmallestGroup = 32;
  const int64_t groups = call.sums.length / group_size;
  float buffers[2][kSize][Values::kChunk];
  for (int64_t start = 0, column = 0; start < groups; start += Values::kChunk) {
    const int count = min<int64_t>(Values::kChunk, groups - start);
    const float *scales[kSize], *biases[kSize];
    for (int pick = 0; pick < kSize; ++pick) {
      const int64_t first = batch.ids[pick] * groups + start;
      scales[pick] = call.scales[0].floats(first, count, buffers[0][pick]);
      biases[pick] = call.biases[0].floats(first, count, buffers[1][pick]);
    }
    for (const int64_t id : batch.next_ids) {
      call.scales[0].prefetch(id * groups + start, count);
      call.biases[0].prefetch(id * groups + start, count);
    }
    for (int group = 0; group < count; ++group) {
      Floats scale[kSize], bias[kSize];
#pragma GCC unroll 4
      for (int pick = 0; pick < kSize; ++pick) {
        scale[pick] = splat(scales[pick][group] * batch.weights[pick]);
        bias[pick] = splat(biases[pick][group] * batch.weights[pick]);
      }
#pragma GCC unroll 4
      for (const char* next : batch.next_rows) {
        __builtin_prefetch(next + column * kBits / 8, 0, 2);
      }
      for (const int64_t end = column + group_size; column < end; column += kSmallestGroup) {
#pragma GCC unroll 4
        for (int64_t i = column; i < column + kSmallestGroup; i += kLanes) {
          Floats sum = load_floats(batch.sums + i);
#pragma GCC unroll 4
          for (int pick = 0; pick < kSize; ++pick) {
            sum += fma(load_levels<kBits>(batch.rows[pick], i), scale[pick], bias[pick]);
          }
          store(batch.sums + i, sum);
        }
      }
    }
  }
}

}  // namespace

void sum_rows(const SumRowsCall& call) {
  const Type type = call.table.tensor.type;
  for_each_batch(call, [&](const Batch& batch, auto size) {
    const auto add = type == Type::kBfloat16  ? add_rows<Bfloat, size>
                     : type == Type::kFloat16 ? add_rows<Half, size>
                                              : add_rows<float, size>;
    add(batch, call.sums.length);
  });
}

void sum_quantized_rows(const SumQuantizedRowsCall& call) {
  const Packing packing = call.settings(0);
  for_each_batch(call, [&](const Batch& batch, auto size) {
    const auto add = packing.bits == 4 ? add_quantized_rows<4, size> : add_quantized_rows<8, size>;
    add(call, packing.group_size, batch);
  });
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
