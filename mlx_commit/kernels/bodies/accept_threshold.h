// The scores that pass are a prefix of the ranking, so only the best candidate needs finding.

#include "../ranking.h"
#include "open_canvas.h"

int own_key = mc::kNoCandidate;
int own_best = canvas;
for (int i = group.index; i < canvas; i += group.size) {
  const int key = mc::rank_key(float(scores[i]), mc::is_set(candidates, i), false);
  if (key > own_key) {
    own_key = key;
    own_best = i;
  }
}
const int best_key = mc::group_max(group, own_key);
const int best = mc::group_min(group, own_key == best_key ? own_best : canvas);

for (int i = group.index; i < canvas; i += group.size) {
  const float score = float(scores[i]);
  const bool passes = settings.strict ? score > settings.threshold : score >= settings.threshold;
  const bool is_chosen =
      (settings.at_least_one && i == best) || (passes && mc::is_set(candidates, i));
  accepted[i] = is_chosen && mc::is_valid(settings, 1.0f);
}
