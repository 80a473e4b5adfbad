// Without token ids, the canvas is 0 wide.

#include "../policy.h"
#include "open_canvas.h"

const mc::Long committed = mc::as_count(lengths[0]);
const int covered = int(mc::within(committed, mc::Long(0), mc::Long(canvas)));
const bool ends = mc::first_stop(group, stop_ids, token_ids.values, covered) < covered;
if (group.index == 0) {
  const bool jumps = jump_rows.given && jump_rows.values[0];
  reasons[0] = mc::reason_for(committed > 0, jumps, ends);
}
