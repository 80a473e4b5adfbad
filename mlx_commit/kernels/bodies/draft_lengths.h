#include "../stops.h"
#include "open_canvas.h"

int length = canvas;
for (int i = group.index; i < length; i += group.size) {
  const mc::Long token = token_ids[i];
  if (token < 0) {
    length = i;
  } else if (i >= draft_ids.length || token != mc::Long(draft_ids.values[i]) ||
             mc::is_stop(stop_ids, token)) {
    length = i + 1;
  }
}
length = mc::group_min(group, length);
if (group.index == 0) {
  lengths[0] = mc::within(settings.max_length, 0, length);
}
