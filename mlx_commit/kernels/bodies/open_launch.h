// How every kernel starts. MLX passes a Metal attribute only if the body names it.
// backends/gpu/sources.py goes on to name the kernel's operands, outputs and settings.

#include "../launch.h"

const mc::Launch launch = mc::read_record<mc::Launch>(launch_words);
const mc::Place at = MC_PLACE(thread_position_in_grid, threads_per_grid, threads_per_threadgroup,
                              thread_index_in_simdgroup);
if (at.row >= launch.rows) {
  return;
}
