#include "../stops.h"
#include "open_canvas.h"

const mc::Long shortened =
    mc::through_first_stop(group, stop_ids, token_ids, positions, canvas, mc::as_count(lengths[0]));
if (group.index == 0) {
  mc::put(commit_lengths, shortened);
}
