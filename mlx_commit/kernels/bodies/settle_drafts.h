// One simdgroup to a position.

#include "open_settling.h"

const mc::Dice dice = mc::further(mc::dice_of(keys, at.row, 0), settings.attempts);
const int token = mc::concluded(*tried, raced, tiles.count, dice, at.lane);
if (at.lane == 0) {
  token_ids[0] = token;
}
