// Reductions over a threadgroup. Every thread must take part, and every thread gets the result.

#include "launch.h"

struct Scratch {
  uint simdgroups[kLargestGroup / kLanes];
  float threads[kLargestGroup];
};

struct Group {
  MC_IN_GROUP Scratch* scratch;
  int index;
  int lane;
  int size;
};

MC_FUNCTION Group group_of(Place at, MC_IN_GROUP Scratch* scratch) {
  return Group{scratch, at.index, at.lane, at.group_size};
}

// Hands simdgroup n's value to lane n of every simdgroup.
template <typename T>
MC_FUNCTION T across_simdgroups(Group group, T value, T neutral) {
  if (group.lane == 0) {
    group.scratch->simdgroups[group.index / kLanes] = same_bits<uint>(value);
  }
  group_barrier();
  T result = neutral;
  if (group.lane < group.size / kLanes) {
    const uint bits = group.scratch->simdgroups[group.lane];
    result = same_bits<T>(bits);
  }
  group_barrier();
  return result;
}

template <typename T>
MC_FUNCTION T group_sum(Group group, T value) {
  return lanes_sum(across_simdgroups(group, lanes_sum(value), T(0)));
}

template <typename T>
MC_FUNCTION T group_min(Group group, T value) {
  const T lowest = lanes_min(value);
  return lanes_min(across_simdgroups(group, lowest, lowest));
}

template <typename T>
MC_FUNCTION T group_max(Group group, T value) {
  const T highest = lanes_max(value);
  return lanes_max(across_simdgroups(group, highest, highest));
}

// Simd operations take 32 bits.
MC_FUNCTION Long group_min_long(Group group, Long value) {
  const int high = group_min(group, int(value >> 32));
  const uint low = group_min(group, int(value >> 32) == high ? uint(value) : ~0u);
  return Long(Ulong(uint(high)) << 32 | Ulong(low));
}
