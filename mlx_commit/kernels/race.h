// Sampling by exponential races: among tiles, then among the lanes of the tile that won, then
// among the tokens of the lane that won. The greatest weight / time is a draw in proportion to
// weight. A small weight wins only with a time near 0, where floats are dense, so the tail is as
// exact as the head.

#include "softmax.h"

enum Level { kAside, kAmongTiles, kAmongLanes, kAmongTokens };

struct Words {
  uint first;
  uint second;
};

MC_FUNCTION Words threefry_round(Words x, int rotation) {
  const uint sum = x.first + x.second;
  return Words{sum, (x.second << rotation | x.second >> (32 - rotation)) ^ sum};
}

// Threefry-2x32 with 20 rounds (Salmon and others, 2011), the generator that MLX uses.
MC_FUNCTION Words threefry(Words key, Words counter) {
  uint spare = key.first ^ key.second ^ 0x1bd11bdau;
  Words x = Words{counter.first + key.first, counter.second + key.second};
  MC_UNROLL
  for (uint block = 1; block <= 5; ++block) {
    const bool odd = block % 2 == 1;
    x = threefry_round(threefry_round(x, odd ? 13 : 17), odd ? 15 : 29);
    x = threefry_round(threefry_round(x, odd ? 26 : 16), odd ? 6 : 24);
    const uint oldest = key.first;
    key = Words{key.second, spare};
    spare = oldest;
    x = Words{x.first + key.first, x.second + key.second + block};
  }
  return x;
}

struct Dice {
  Words key;
  uint position;  // among those that share the key
};

MC_FUNCTION Dice dice_of(Optional<uint> keys, int row, int first_position) {
  return Dice{Words{keys.values[0], keys.values[1]}, uint(first_position) + uint(row % keys.run)};
}

struct Runner {
  float speed;
  int index;
};

MC_FUNCTION Words bits_for(Dice dice, Level level, int index) {
  return threefry(dice.key, Words{dice.position, uint(level) << 28 | uint(index)});
}

// In (0, 1), from 64 random bits.
MC_FUNCTION float uniform(Dice dice, Level level, int index) {
  const Words bits = bits_for(dice, level, index);
  const float unit = 1.0f / 4294967296.0f;
  return at_most((float(bits.first) + (float(bits.second) + 0.5f) * unit) * unit, 0.99999994f);
}

// Dice for one more draw at the same position.
MC_FUNCTION Dice further(Dice dice, int number) {
  return Dice{bits_for(dice, kAside, number + 1), dice.position};
}

// Enters `index` in a level's race, and keeps the faster.
MC_FUNCTION Runner enter(Runner best, Dice dice, Level level, int index, float weight) {
  const float fraction = uniform(dice, level, index);
  const float speed = weight / -log_below_one(1 - fraction, -fraction);
  return speed > best.speed ? Runner{speed, index} : best;
}

MC_FUNCTION int winner(Runner best) {
  const float fastest = lanes_max(best.speed);
  return lanes_min(best.speed == fastest ? best.index : int(kLargestInt));
}

// The softmax must be usable. A weight of 0 has speed 0, and never wins.
template <typename R>
MC_FUNCTION int draw_token(R row, Tiles tiles, Curve whole, Dice dice, int lane) {
  const Runner nobody = Runner{0, 0};
  Runner best = nobody;
  for (int tile = lane; tile < tiles.count; tile += kLanes) {
    best = enter(best, dice, kAmongTiles, tile, tile_mass(tiles, whole, tile));
  }
  const int start = winner(best) * kTile;

  float x[kPerLane];
  load_weights(row, whole, start, lane, x);
  float mass = 0;
  MC_UNROLL
  for (int i = 0; i < kPerLane; ++i) {
    mass += x[i];
  }
  const int holder = winner(enter(nobody, dice, kAmongLanes, lane, mass));

  static_assert(int(kPerLane) == int(kLanes), "each lane enters one of the holder's tokens");
  const float weight = weight_at(row, whole, Long(token_at(start, holder, lane)));
  return token_at(start, holder, winner(enter(nobody, dice, kAmongTokens, lane, weight)));
}
