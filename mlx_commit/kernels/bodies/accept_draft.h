// One simdgroup walks a row.

#include "../stops.h"

const int canvas = launch.width;

int last = canvas;
int earlier = 0;
for (int first = 0; first < canvas; first += mc::kLanes) {
  const int i = first + at.lane;
  const int is_candidate = i < canvas && mc::is_set(candidates, i) ? 1 : 0;
  bool ends = false;
  if (is_candidate && i < last) {
    const mc::Long token = mc::Long(token_ids[i]);
    ends = token != mc::Long(draft_ids[i]) || mc::is_stop(stop_ids, token);
  }
  last = mc::lanes_min(ends ? i : last);
  const int taken = earlier + mc::lanes_running_sum(is_candidate);
  earlier = mc::lanes_max(taken);
  if (i < canvas) {
    accepted[i] = is_candidate && i <= last && taken <= settings.count;
  }
}
