// How every kernel starts. MLX passes a Metal attribute only if the body names it.

#include "../launch.h"

const mc::Launch launch = *reinterpret_cast<const MC_IN_DEVICE mc::Launch*>(launch_words);
const mc::Place at = MC_PLACE(thread_position_in_grid, threads_per_grid, threads_per_threadgroup,
                              thread_index_in_simdgroup);
if (at.row >= launch.rows) {
  return;
}
