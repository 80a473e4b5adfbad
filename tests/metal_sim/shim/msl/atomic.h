// Relaxed 32-bit integer atomics. Fibers are never preempted, so plain operations are atomic.
#pragma once

#include "types.h"

#ifdef SIM_LINT
// OpenCL has built-in types of these names.
#define atomic_int msl_atomic_int
#define atomic_uint msl_atomic_uint
#endif

namespace metal {

enum memory_order { memory_order_relaxed };

template <typename T>
struct atomic {
  static_assert(__is_integral(T) && sizeof(T) == 4,
                "only atomic_int and atomic_uint are simulated");
  using Value = T;

  atomic() = default;
  atomic(const atomic&) = delete;
  atomic& operator=(const atomic&) = delete;

  T sim_value;
};

using atomic_int = atomic<int>;
using atomic_uint = atomic<uint>;

// The race detector hears of these accesses through sim_atomic_access, and not as plain ones.
#define SIM_ATOMIC_FUNCTION \
  template <typename T>     \
  __attribute__((no_sanitize("thread"), noinline))

#define SIM_ATOMIC_UPDATE(space, name, result)                                                    \
  SIM_ATOMIC_FUNCTION T name(volatile space atomic<T>* object, typename atomic<T>::Value operand, \
                             memory_order) {                                                      \
    sim::sim_atomic_access(ulong(object), true, true);                                            \
    T old = object->sim_value;                                                                    \
    object->sim_value = result;                                                                   \
    return old;                                                                                   \
  }

#define SIM_ATOMIC_FUNCTIONS(space)                                                               \
  SIM_ATOMIC_FUNCTION T atomic_load_explicit(const volatile space atomic<T>* object,              \
                                             memory_order) {                                      \
    sim::sim_atomic_access(ulong(object), true, false);                                           \
    return object->sim_value;                                                                     \
  }                                                                                               \
  SIM_ATOMIC_FUNCTION void atomic_store_explicit(volatile space atomic<T>* object,                \
                                                 typename atomic<T>::Value value, memory_order) { \
    sim::sim_atomic_access(ulong(object), false, true);                                           \
    object->sim_value = value;                                                                    \
  }                                                                                               \
  SIM_ATOMIC_UPDATE(space, atomic_exchange_explicit, operand)                                     \
  SIM_ATOMIC_UPDATE(space, atomic_fetch_add_explicit, uint(old) + uint(operand))                  \
  SIM_ATOMIC_UPDATE(space, atomic_fetch_sub_explicit, uint(old) - uint(operand))                  \
  SIM_ATOMIC_UPDATE(space, atomic_fetch_and_explicit, (old & operand))                            \
  SIM_ATOMIC_UPDATE(space, atomic_fetch_or_explicit, (old | operand))                             \
  SIM_ATOMIC_UPDATE(space, atomic_fetch_min_explicit, (operand < old ? operand : old))            \
  SIM_ATOMIC_UPDATE(space, atomic_fetch_max_explicit, (operand > old ? operand : old))

SIM_ATOMIC_FUNCTIONS(threadgroup)
#ifdef SIM_LINT
SIM_ATOMIC_FUNCTIONS(device)
#endif

}  // namespace metal
