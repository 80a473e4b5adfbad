// The scores that pass are a prefix of the ranking, so only the best candidate needs finding.

#include "../ranking.h"
#include "open_canvas.h"

const mc::Acceptance settings = mc::read_settings<mc::Acceptance>(launch_words);
const auto eligible = mc::if_given(launch.given.candidates, candidates, start);
int own_key = mc::kNoCandidate;
int own_best = canvas;
for (int i = group.index; i < canvas; i += group.size) {
  const int key = mc::rank_key(float(scores[start + i]), mc::is_set(eligible, i), false);
  if (key > own_key) {
    own_key = key;
    own_best = i;
  }
}
const int best_key = mc::group_max(group, own_key);
const int best = mc::group_min(group, own_key == best_key ? own_best : canvas);

for (int i = group.index; i < canvas; i += group.size) {
  const float score = float(scores[start + i]);
  const bool passes = settings.strict ? score > settings.threshold : score >= settings.threshold;
  accepted[start + i] = i == best || (passes && mc::is_set(eligible, i));
}
