// One simdgroup to a position. Each finds the longest prefix of its row that passes.

for (int i = at.lane; i < notes_length; i += mc::kLanes) {
  notes[i] = 0;  // Only a CPU needs them.
}
#include "open_settling.h"

const int index = mc::place_among(draft_ids, at.row);
int ahead = draft_ids.length + 1 - index;
int token = mc::kFailed;
MC_NO_UNROLL
while (token == mc::kFailed) {
  --ahead;
  const mc::Dice dice = mc::further(mc::dice_of(keys, at.row + ahead, 0), settings.attempts);
  token = mc::concluded(tried[ahead], raced + mc::Long(ahead) * tiles.count, tiles.count, dice,
                        at.lane);
}
if (at.lane == 0) {
  token_ids[0] = ahead > 0 ? int(draft_ids.values[index]) : ahead == 0 ? token : -1;
}
