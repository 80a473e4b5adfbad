// One simdgroup walks a row.

#include "../stops.h"
#include "open_launch.h"

const mc::Acceptance settings = mc::read_settings<mc::Acceptance>(launch_words);
const mc::Stops stops = {stop_ids, settings.stop_count};
const int canvas = launch.width;
const mc::Long start = mc::Long(at.row) * canvas;
const auto eligible = mc::if_given(launch.given.candidates, candidates, start);

int last = canvas;
int earlier = 0;
for (int first = 0; first < canvas; first += mc::kLanes) {
  const int i = first + at.lane;
  const int is_candidate = i < canvas && mc::is_set(eligible, i) ? 1 : 0;
  bool ends = false;
  if (is_candidate && i < last) {
    const mc::Long token = mc::Long(token_ids[start + i]);
    ends = token != mc::Long(draft_ids[start + i]) || mc::is_stop(stops, token);
  }
  last = mc::lanes_min(ends ? i : last);
  const int count = earlier + mc::lanes_running_sum(is_candidate);
  earlier = mc::lanes_max(count);
  if (i < canvas) {
    accepted[start + i] = is_candidate && i <= last && count <= settings.count;
  }
}
