// What every kernel is told about its launch. backends/gpu/plans.py writes it.

#include "numbers.h"
#include "settings.h"

enum { kLanes = 32, kLargestGroup = 256 };

// For each input, how many of the launch's rows one of its own rows serves, or 0 if it is absent.
// An absent input is bound to a placeholder, so that one compiled kernel serves with and without.
struct Given {
  int valid_mask;
  int positions;
  int remaining;
  int active;
  int jump_rows;
  int token_ids;
  int candidates;
  int temperature;
  int marks;
  int cutoff;
  int keys;
};

struct Launch {
  int rows;
  int width;
  Given given;
};

// The op's settings follow the Launch.
template <typename Settings>
MC_FUNCTION Settings read_settings(const MC_IN_DEVICE uint* words) {
  return *reinterpret_cast<const MC_IN_DEVICE Settings*>(words + sizeof(Launch) / sizeof(uint));
}

// A thread's place. A row has one or more whole threadgroups, each of whole simdgroups.
struct Place {
  int row;
  int x;      // in the row
  int index;  // in the threadgroup
  int lane;   // in the simdgroup
  int group_size;
};

MC_FUNCTION Place place(uint row, uint x, uint group_size, uint lane) {
  return Place{int(row), int(x), int(x & (group_size - 1)), int(lane), int(group_size)};
}

// Metal binds short inputs in another address space, so pointers to inputs are always deduced.
template <typename Pointer>
struct Optional {
  Pointer values;
  bool given;
};

template <typename Pointer>
MC_FUNCTION Optional<Pointer> if_given(int given, Pointer values, Long offset) {
  return Optional<Pointer>{values + (given ? offset : Long(0)), given != 0};
}

// An absent mask is set everywhere.
template <typename Pointer>
MC_FUNCTION bool is_set(Optional<Pointer> mask, int i) {
  return !mask.given || bool(mask.values[i]);
}
