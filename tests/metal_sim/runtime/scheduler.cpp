#include "scheduler.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "failure.h"
#include "fiber.h"
#include "race_detector.h"

namespace sim {
namespace {

constexpr size_t kMaxThreadgroupBytes = 32 * 1024;

enum class State { ready, at_simd_operation, at_barrier, done };

struct Thread {
  Context context;
  State state;
  Site site;
  unsigned value;
  int memory_flags;
};

struct Threadgroup {
  Extent position;
  Extent size;
  std::vector<unsigned long> variables;
  size_t bytes = 0;

  unsigned thread_count() const { return size[0] * size[1] * size[2]; }
};

Dispatch dispatch;
void (*kernel)();
Threadgroup group;
std::vector<Thread> threads;  // Kept from launch to launch, each parked in thread_body.
Thread* running;
Context scheduler;
Exchange exchanged;

uint64_t ceil_div(uint64_t a, uint64_t b) {
  return (a + b - 1) / b;
}

Extent unflatten(uint64_t index, const Extent& size) {
  return {index % size[0], index / size[0] % size[1], index / size[0] / size[1]};
}

uint64_t groups_along(int axis) {
  return ceil_div(dispatch.grid[axis], dispatch.threadgroup[axis]);
}

uint64_t in_order(uint64_t step, uint64_t count) {
  return dispatch.reversed ? count - 1 - step : step;
}

void suspend(State state, Site site, int memory_flags = 0) {
  running->state = state;
  running->site = site;
  running->memory_flags = memory_flags;
  sim_switch_context(&running->context, scheduler);
}

void thread_body() {
  while (true) {
    kernel();
    suspend(State::done, {});
  }
}

// Releases the threads if any of them waits in `state`. All must then wait at the same site.
bool release(std::span<Thread> peers, State state, const char* operation) {
  auto first = std::ranges::find(peers, state, &Thread::state);
  if (first == peers.end()) {
    return false;
  }
  for (Thread& peer : peers) {
    if (peer.state != state || peer.site.line != first->site.line ||
        peer.site.column != first->site.column) {
      fail("divergent %s at line %d: thread %td reaches it and thread %td does not", operation,
           first->site.line, &*first - threads.data(), &peer - threads.data());
    }
    peer.state = State::ready;
  }
  return true;
}

// Runs a simdgroup to its next threadgroup barrier, or to its end.
void run_simdgroup(unsigned index) {
  unsigned start = index * kSimdWidth;
  std::span lanes(&threads[start], std::min(kSimdWidth, group.thread_count() - start));
  while (true) {
    for (unsigned step = 0; step < lanes.size(); ++step) {
      running = &lanes[in_order(step, lanes.size())];
      sim_switch_context(&scheduler, running->context);
    }
    if (!release(lanes, State::at_simd_operation, "simd operation")) {
      return;
    }
    std::ranges::transform(lanes, exchanged.values.begin(), &Thread::value);
    exchanged.width = lanes.size();
    exchanged.combined = false;
    races::simdgroup_barrier(index, lanes[0].memory_flags);
  }
}

void run_threadgroup(const Extent& position) {
  group = {.position = position};
  for (int axis = 0; axis < 3; ++axis) {
    // As with dispatchThreads, groups at the edge of the grid are smaller.
    uint64_t full = dispatch.threadgroup[axis];
    group.size[axis] = std::min(full, dispatch.grid[axis] - position[axis] * full);
  }
  while (threads.size() < group.thread_count()) {
    threads.push_back({.context = make_context(thread_body)});
  }
  races::begin_threadgroup();
  unsigned simdgroups = ceil_div(group.thread_count(), kSimdWidth);
  while (true) {
    for (unsigned step = 0; step < simdgroups; ++step) {
      run_simdgroup(in_order(step, simdgroups));
    }
    if (!release({threads.data(), group.thread_count()}, State::at_barrier, "barrier")) {
      return;
    }
    races::threadgroup_barrier(threads[0].memory_flags);
  }
}

}  // namespace

void run_grid(void (*entry)(), const Dispatch& launch) {
  kernel = entry;
  dispatch = launch;
  Extent groups = {groups_along(0), groups_along(1), groups_along(2)};
  uint64_t count = groups[0] * groups[1] * groups[2];
  for (uint64_t step = 0; step < count; ++step) {
    run_threadgroup(unflatten(in_order(step, count), groups));
  }
}

unsigned current_thread() {
  return running - threads.data();
}

Exchange& exchange(unsigned value, Site site) {
  running->value = value;
  suspend(State::at_simd_operation, site);
  return exchanged;
}

void sim_barrier(Scope scope, int memory_flags, Site site) {
  suspend(scope == Scope::one_simdgroup ? State::at_simd_operation : State::at_barrier, site,
          memory_flags);
}

void sim_declare_threadgroup(unsigned long address, unsigned long size, unsigned long name) {
  if (std::ranges::count(group.variables, address)) {
    return;
  }
  group.variables.push_back(address);
  group.bytes += ceil_div(size, 16) * 16;
  if (group.bytes > kMaxThreadgroupBytes) {
    fail("threadgroup memory exceeds %zu bytes", kMaxThreadgroupBytes);
  }
  std::memset(reinterpret_cast<void*>(address), dispatch.poison, size);
  races::watch(reinterpret_cast<const char*>(name), address, size, races::Memory::threadgroup);
}

unsigned sim_attribute(Attribute attribute, int axis) {
  unsigned index = current_thread();
  switch (attribute) {
    case Attribute::thread_position_in_grid:
      return group.position[axis] * dispatch.threadgroup[axis] + unflatten(index, group.size)[axis];
    case Attribute::thread_position_in_threadgroup:
      return unflatten(index, group.size)[axis];
    case Attribute::threadgroup_position_in_grid:
      return group.position[axis];
    case Attribute::threads_per_threadgroup:
      return group.size[axis];
    case Attribute::threadgroups_per_grid:
      return groups_along(axis);
    case Attribute::threads_per_grid:
      return dispatch.grid[axis];
    case Attribute::thread_index_in_threadgroup:
      return index;
    case Attribute::thread_index_in_simdgroup:
      return index % kSimdWidth;
    case Attribute::simdgroup_index_in_threadgroup:
      return index / kSimdWidth;
    case Attribute::simdgroups_per_threadgroup:
      return ceil_div(group.thread_count(), kSimdWidth);
    case Attribute::threads_per_simdgroup:
      return kSimdWidth;
  }
}

}  // namespace sim
