// One threadgroup to a position. Its first simdgroup draws, and then all of it lists the leaders.

#include "../leaders.h"
#include "../race.h"
#include "open_radix.h"
#include "open_softmax.h"

// Where nothing can be drawn, the unusable softmax is what gets reported.
auto shown_row = row;
mc::Tiles shown_tiles = tiles;
mc::Softmax shown = softmax;
if (own_summaries.given && softmax.usable) {
  shown_row = mc::unedited(row);
  shown_tiles = mc::tiles_of(own_summaries.values, row.vocab);
  shown = mc::softmax_of(shown_row, shown_tiles, at.lane, 1.0f);
}

if (at.index < mc::kLanes) {
  int token = -1;
  if (softmax.usable && keys.given && settings.temperature > 0) {
    token = mc::draw_token(row, tiles, softmax.curve, mc::dice_of(keys, at.row, 0), at.lane);
  } else if (softmax.usable) {
    token = mc::greedy_token(row, tiles, softmax, at.lane);
  }
  if (at.lane == 0) {
    sampled_ids[0] = token;
    sampled_logprobs[0] = mc::logprob_of(shown, mc::logit_at(shown_row, mc::Long(token)));
  }
}

MC_SHARED mc::Candidates candidates;
const mc::Leaderboard board = {ids, logprobs, leading_logits, settings.count, -1};
if (settings.count > 0) {
  mc::list_leaders(group, histogram, &candidates, shown_row, shown_tiles,
                   mc::Peaks{peaks, peaks_length}, shown, board);
} else if (at.index == 0) {
  ids[0] = -1;
  logprobs[0] = leading_logits[0] = mc::not_a_number();
}
