// Without token ids, the canvas is 0 wide.

#include "../policy.h"
#include "open_canvas.h"

const mc::Stops stops = {stop_ids, mc::read_settings<mc::Selection>(launch_words).stop_count};
const mc::Long committed = mc::as_count(lengths[at.row]);
const int covered = int(mc::within(committed, mc::Long(0), mc::Long(canvas)));
const bool ends = mc::first_stop(group, stops, token_ids + start, covered) < covered;
if (group.index == 0) {
  const bool jumps = launch.given.jump_rows && bool(jump_rows[at.row]);
  reasons[at.row] = mc::reason_for(committed > 0, jumps, ends);
}
