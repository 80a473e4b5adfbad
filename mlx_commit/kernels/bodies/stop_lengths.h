#include "../stops.h"
#include "open_canvas.h"

const mc::Stops stops = {stop_ids, mc::read_settings<mc::Selection>(launch_words).stop_count};
const mc::Long shortened = mc::through_first_stop(
    group, stops, token_ids + start, mc::if_given(launch.given.positions, positions, 0), canvas,
    mc::as_count(lengths[at.row]));
if (group.index == 0) {
  mc::put(commit_lengths + at.row, shortened);
}
