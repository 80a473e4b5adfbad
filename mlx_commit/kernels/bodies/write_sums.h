MC_UNROLL
for (int i = 0; i < mc::kColumnsPerThread; ++i) {
  if (first + i < launch.width) {
    sums[first + i] = own_sums[i];
  }
}
