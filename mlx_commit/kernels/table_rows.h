// Four adjacent columns of a table's row, from a multiple of four.

#include "launch.h"

enum { kColumnsPerThread = 4 };

template <typename T>
MC_FUNCTION void add_columns(Strided<T> table, int id, int first, int dim, float weight,
                             MC_IN_THREAD float* sums) {
  const MC_IN_DEVICE T* row = table.values + id * table.row_step;
  MC_UNROLL
  for (int i = 0; i < kColumnsPerThread; ++i) {
    const float value = float(row[at_most(first + i, dim - 1) * table.step]);
    sums[i] = multiply_add(value, weight, sums[i]);
  }
}

// The four lie in one word and in one group. The lowest bits come first.
MC_FUNCTION void add_quantized_columns(Strided<uint> table, int bits, int id, int first,
                                       float scale, float bias, MC_IN_THREAD float* sums) {
  const uint bit = uint(first) * uint(bits);
  const uint word = table.values[id * table.row_step + Long(bit / 32) * table.step] >> bit % 32;
  MC_UNROLL
  for (int i = 0; i < kColumnsPerThread; ++i) {
    sums[i] += multiply_add(float(word >> i * bits & ((1u << bits) - 1)), scale, bias);
  }
}
