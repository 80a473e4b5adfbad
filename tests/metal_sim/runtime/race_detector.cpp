#include "race_detector.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

#include "failure.h"
#include "scheduler.h"

namespace sim::races {
namespace {

// The smallest unit that holds two accesses, when no barrier orders them.
enum class Distance : uint8_t { ordered, simdgroup, threadgroup, grid };

// The last read or write of a byte. It also stands for the earlier ones that it is not ordered
// with, which lie within `spread` of it.
struct Access {
  uint32_t time;  // 0 is never.
  uint16_t thread;
  Distance spread;
  bool atomic;

  bool operator==(const Access& other) const {
    return std::bit_cast<uint64_t>(*this) == std::bit_cast<uint64_t>(other);
  }
};

struct History {
  Access write;
  Access read;

  bool operator==(const History&) const = default;
};

struct Region {
  const char* name;
  uintptr_t address;
  size_t size;
  Memory memory;
  std::vector<History> bytes;
};

// When the last barriers on one address space were passed.
struct Barriers {
  uint32_t threadgroup;
  uint32_t simdgroup[32];
};

bool enabled;
std::vector<Region> regions;
uint32_t now;
uint32_t threadgroup_start;
Barriers barriers[2];  // Device, then threadgroup memory: the bits of mem_flags.

Distance distance(const Access& past, unsigned thread, const Barriers& passed) {
  if (past.time == 0) {
    return Distance::ordered;
  }
  if (past.time < threadgroup_start || past.spread == Distance::grid) {
    return Distance::grid;
  }
  if (past.time < passed.threadgroup) {
    return Distance::ordered;
  }
  if (past.thread / kSimdWidth != thread / kSimdWidth || past.spread == Distance::threadgroup) {
    return Distance::threadgroup;
  }
  if (past.time < passed.simdgroup[thread / kSimdWidth]) {
    return Distance::ordered;
  }
  return past.thread != thread ? Distance::simdgroup : past.spread;
}

// A byte's history once this access, which must not race with it, is added.
History extended(const Region& region, size_t offset, bool writes, bool atomic) {
  const History history = region.bytes[offset];
  unsigned thread = current_thread();
  const Barriers& passed = barriers[region.memory == Memory::threadgroup];
  auto check = [&](const Access& past, const char* past_kind) {
    Distance apart = distance(past, thread, passed);
    if (apart != Distance::ordered && !(atomic && past.atomic)) {
      fail("race: %s after %s of `%s` at byte %zu, by thread %u, %s", writes ? "write" : "read",
           past_kind, region.name, offset, thread,
           apart == Distance::grid ? "across threadgroups" : "with no barrier between");
    }
  };
  check(history.write, "write");
  if (writes) {
    check(history.read, "read");
  } else if (history.write.time == 0 && region.memory != Memory::initialised_output) {
    fail("uninitialised read of `%s` at byte %zu, by thread %u", region.name, offset, thread);
  }
  const Access last = writes ? history.write : history.read;
  Distance spread = distance(last, thread, passed);
  Access own = {now, static_cast<uint16_t>(thread), spread,
                atomic && (spread == Distance::ordered || last.atomic)};
  return writes ? History{own, history.read} : History{history.write, own};
}

void access(const void* pointer, size_t size, bool writes, bool atomic = false) {
  for (Region& region : regions) {
    size_t start = reinterpret_cast<uintptr_t>(pointer) - region.address;
    if (start >= region.size) {
      continue;
    }
    if (region.memory == Memory::padding) {
      fail("out of bounds: access before the start of `%s`", region.name);
    }
    // The bytes of one value nearly always share their history, and so their verdict.
    size_t end = std::min(start + size, region.size);
    for (size_t offset = start; offset < end;) {
      const History before = region.bytes[offset];
      const History after = extended(region, offset, writes, atomic);
      for (; offset < end && region.bytes[offset] == before; ++offset) {
        region.bytes[offset] = after;
      }
    }
    return;
  }
}

}  // namespace

void begin_launch(bool enable) {
  enabled = enable;
  regions.clear();
  now = 0;
  std::ranges::fill(barriers, Barriers{});
}

void watch(const char* name, uintptr_t address, size_t size, Memory memory) {
  if (enabled && size > 0) {
    regions.push_back({name, address, size, memory, std::vector<History>(size)});
  }
}

void begin_threadgroup() {
  threadgroup_start = ++now;
  std::erase_if(regions, [](const Region& region) { return region.memory == Memory::threadgroup; });
}

void threadgroup_barrier(int memory_flags) {
  for (int space = 0; space < 2; ++space) {
    if (memory_flags >> space & 1) {
      barriers[space].threadgroup = ++now;
    }
  }
}

void simdgroup_barrier(unsigned simdgroup, int memory_flags) {
  for (int space = 0; space < 2; ++space) {
    if (memory_flags >> space & 1) {
      barriers[space].simdgroup[simdgroup] = ++now;
    }
  }
}

void check_outputs_written() {
  for (const Region& region : regions) {
    for (size_t offset = 0; region.memory == Memory::output && offset < region.size; ++offset) {
      if (region.bytes[offset].write.time == 0) {
        fail("unwritten output: `%s` at byte %zu", region.name, offset);
      }
    }
  }
}

// What -fsanitize=thread makes a kernel call.
extern "C" {

#define SIM_ACCESS_HOOKS(prefix, size)      \
  void prefix##read##size(void* pointer) {  \
    access(pointer, size, false);           \
  }                                         \
  void prefix##write##size(void* pointer) { \
    access(pointer, size, true);            \
  }
#define SIM_SIZED_HOOKS(size) \
  SIM_ACCESS_HOOKS(__tsan_, size) SIM_ACCESS_HOOKS(__tsan_unaligned_, size)

SIM_SIZED_HOOKS(1)
SIM_SIZED_HOOKS(2)
SIM_SIZED_HOOKS(4)
SIM_SIZED_HOOKS(8)
SIM_SIZED_HOOKS(16)

void __tsan_init() {}

void* __tsan_memmove(void* to, const void* from, size_t size) {
  access(from, size, false);
  access(to, size, true);
  return std::memmove(to, from, size);
}

void* __tsan_memcpy(void* to, const void* from, size_t size) {
  return __tsan_memmove(to, from, size);
}

void* __tsan_memset(void* to, int value, size_t size) {
  access(to, size, true);
  return std::memset(to, value, size);
}

}  // extern "C"

}  // namespace sim::races

void sim::sim_atomic_access(unsigned long address, bool reads, bool writes) {
  if (reads) {
    races::access(reinterpret_cast<void*>(address), 4, false, true);
  }
  if (writes) {
    races::access(reinterpret_cast<void*>(address), 4, true, true);
  }
}
