// How a kernel starts that gives a thread four columns of a position's sum.

#include "../table_rows.h"

const int first = at.x * mc::kColumnsPerThread;
if (first >= launch.width) {
  return;
}
const int count = mc::at_most(counts[0], ids_length);
float own_sums[mc::kColumnsPerThread] = {0, 0, 0, 0};
