#include "open_sums.h"

const int groups = launch.width / settings.group_size;
const int own_group = first / settings.group_size;
for (int pick = 0; pick < count; ++pick) {
  if (ids[pick] >= 0 && ids[pick] < table.rows) {
    const mc::Long place = mc::Long(ids[pick]) * groups + own_group;
    mc::add_quantized_columns(table, settings.bits, ids[pick], first,
                              float(scales[place]) * weights[pick],
                              float(biases[place]) * weights[pick], own_sums);
  }
}

#include "write_sums.h"
