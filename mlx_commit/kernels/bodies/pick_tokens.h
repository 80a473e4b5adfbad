// One threadgroup to a position, and one simdgroup at a time to a tile. Only tiles with a heavy
// token or with a point are read again. Sums over the tiles give each its own run of slots, so the
// picks come out in the same order every time.

#include "../running.h"
#include "open_softmax.h"

// Of each tile, and then of all tiles up to and including it.
MC_SHARED float light_masses[mc::kMostPickedTiles];
MC_SHARED int heavy_counts[mc::kMostPickedTiles];
const float whole = mc::by_row(share, 1.0f);
const bool is_spoiled = whole != 0 && !(softmax.usable && whole > 0);
const int tile_count = is_spoiled || whole == 0 ? 0 : tiles.count;
const float unit = whole / softmax.mass;
const float heavy = 1 / (unit * float(settings.resolution));
const int first_tile = at.index / mc::kLanes;
const int tile_step = at.group_size / mc::kLanes;
float x[mc::kPerLane];

MC_NO_UNROLL
for (int tile = first_tile; tile < tile_count; tile += tile_step) {
  float light = mc::tile_mass(tiles, softmax.curve, tile);
  int heavies = 0;
  if (mc::weight_of(mc::gap_of(softmax.curve, tiles.summaries[tile].peak)) >= heavy) {
    mc::load_weights(row, softmax.curve, tile * mc::kTile, at.lane, x);
    light = 0;
    MC_UNROLL
    for (int i = 0; i < mc::kPerLane; ++i) {
      light += x[i] >= heavy ? 0.0f : x[i];
      heavies += x[i] >= heavy ? 1 : 0;
    }
    light = mc::lanes_sum(light);
    heavies = mc::lanes_sum(heavies);
  }
  if (at.lane == 0) {
    light_masses[tile] = light;
    heavy_counts[tile] = heavies;
  }
}
mc::group_barrier();
for (int tile = 1; at.index == 0 && tile < tile_count; ++tile) {
  light_masses[tile] += light_masses[tile - 1];
  heavy_counts[tile] += heavy_counts[tile - 1];
}
mc::group_barrier();

const float tail = tile_count ? light_masses[tile_count - 1] : 0.0f;
const int points =
    tile_count ? mc::rounded_up(mc::at_most(tail * unit, whole) * float(settings.resolution)) : 0;
const float spacing = points ? tail / float(points) : mc::infinity();
const int count =
    mc::at_most(tile_count ? heavy_counts[tile_count - 1] + points : int(is_spoiled), ids_length);

MC_NO_UNROLL
for (int tile = first_tile; tile < tile_count; tile += tile_step) {
  const float light_before = tile ? light_masses[tile - 1] : 0.0f;
  const int heavies_before = tile ? heavy_counts[tile - 1] : 0;
  const int first_point = mc::points_below(light_before, spacing, points);
  const int end_point = mc::points_below(light_masses[tile], spacing, points);
  if (first_point == end_point && heavies_before == heavy_counts[tile]) {
    continue;
  }
  const int start = tile * mc::kTile;
  mc::load_weights(row, softmax.curve, start, at.lane, x);
  int heavies = 0;
  MC_UNROLL
  for (int i = 0; i < mc::kPerLane; ++i) {
    heavies += x[i] >= heavy ? 1 : 0;
  }
  int slot = heavies_before + first_point + mc::lanes_running_sum(heavies) - heavies;
  uint32_t lights = 0;
  MC_UNROLL
  for (int i = 0; i < mc::kPerLane; ++i) {
    if (x[i] >= heavy && slot < count) {
      ids[slot] = mc::token_at(start, at.lane, i);
      weights[slot++] = x[i] * unit;
    }
    x[i] = x[i] >= heavy ? 0.0f : x[i];
    lights |= x[i] > 0 ? 1u << i : 0u;
  }

  mc::to_running_sums(at.lane, x);
  MC_NO_UNROLL
  for (int point = first_point; point < end_point; ++point) {
    const float mass = (float(point) + 0.5f) * spacing - light_before;
    const int token = mc::first_token_past(x, lights, mass, start, at.lane);
    const int own_slot = heavy_counts[tile] + point;
    if (at.lane == 0 && own_slot < count) {
      ids[own_slot] = token;
      weights[own_slot] = spacing * unit;
    }
  }
}

for (int slot = count + at.index; slot < ids_length; slot += at.group_size) {
  ids[slot] = -1;
  weights[slot] = 0;
}
if (at.index == 0) {
  counts[0] = count;
  if (is_spoiled) {
    ids[0] = 0;
    weights[0] = mc::not_a_number();
  }
}
