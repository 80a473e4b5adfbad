// Runs a grid: one threadgroup at a time, each thread a fiber, each simdgroup in lock step.
#pragma once

#include <array>
#include <cstdint>

#include "abi.h"

namespace sim {

constexpr unsigned kSimdWidth = 32;

using Extent = std::array<uint64_t, 3>;

struct Dispatch {
  Extent grid;
  Extent threadgroup;
  uint64_t reversed;  // Run the last threadgroup, simdgroup and lane first.
  uint64_t poison;    // The byte that fills uninitialised memory.
};

void run_grid(void (*kernel)(), const Dispatch& dispatch);

// The running thread's index in its threadgroup.
unsigned current_thread();

// What each lane of a simdgroup brought to a simd operation.
struct Exchange {
  std::array<unsigned, kSimdWidth> values;
  unsigned width;
  bool combined;  // The first lane to resume has replaced the values by the results.
};

// Waits for the running thread's simdgroup to reach `site`.
Exchange& exchange(unsigned value, Site site);

}  // namespace sim
