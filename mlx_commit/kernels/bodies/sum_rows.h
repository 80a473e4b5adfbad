#include "open_sums.h"

for (int pick = 0; pick < count; ++pick) {
  if (ids[pick] >= 0 && ids[pick] < table.rows) {
    mc::add_columns(table, ids[pick], first, launch.width, weights[pick], own_sums);
  }
}

#include "write_sums.h"
