// One threadgroup to a position.

#include "../leaders.h"
#include "open_radix.h"
#include "open_softmax.h"

MC_SHARED mc::Candidates candidates;
const mc::Leaderboard board = {ids, logprobs, leading_logits, settings.count, 0};
mc::list_leaders(group, histogram, &candidates, row, tiles, mc::Peaks{peaks, peaks_length}, softmax,
                 board);
