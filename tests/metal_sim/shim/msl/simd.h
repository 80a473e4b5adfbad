// Barriers and simdgroup functions.
#pragma once

#include "vector.h"

// A last parameter, which the kernel leaves out, that tells one call from another.
#define SIM_SITE sim::Site site = {__builtin_LINE(), __builtin_COLUMN()}

namespace sim {

// How a type crosses lanes. As in Metal, bool, bfloat and 64-bit integers cannot.
template <typename T>
struct Lane {};

#define SIM_LANE_TYPE(T, Wide, scalar)                                                 \
  template <>                                                                          \
  struct Lane<T> {                                                                     \
    using Value = T;                                                                   \
    static T shuffle(T value, uint lane, Site site) {                                  \
      return T(as_type<Wide>(sim_shuffle(as_type<uint>(Wide(value)), lane, site)));    \
    }                                                                                  \
    static T reduce(T value, Combine combine, Lanes lanes, Site site) {                \
      uint bits = as_type<uint>(Wide(value));                                          \
      return T(as_type<Wide>(sim_reduce(bits, Scalar::scalar, combine, lanes, site))); \
    }                                                                                  \
  };

SIM_LANE_TYPE(float, float, float32)
SIM_LANE_TYPE(half, float, float32)
SIM_LANE_TYPE(int, int, int32)
SIM_LANE_TYPE(short, int, int32)
SIM_LANE_TYPE(uint, uint, uint32)
SIM_LANE_TYPE(ushort, uint, uint32)

template <typename T, int N>
struct Lane<metal::vec<T, N>> {
  using Value = metal::vec<T, N>;

  static Value shuffle(Value value, uint lane, Site site) {
    for (int i = 0; i < N; ++i) {
      value[i] = Lane<T>::shuffle(value[i], lane, site);
    }
    return value;
  }

  static Value reduce(Value value, Combine combine, Lanes lanes, Site site) {
    for (int i = 0; i < N; ++i) {
      value[i] = Lane<T>::reduce(value[i], combine, lanes, site);
    }
    return value;
  }
};

template <typename T>
using LaneValue = typename Lane<T>::Value;

inline uint own_lane() {
  return sim_attribute(Attribute::thread_index_in_simdgroup, 0);
}

}  // namespace sim

namespace metal {

enum class mem_flags { mem_none, mem_device, mem_threadgroup };

constexpr mem_flags operator|(mem_flags a, mem_flags b) {
  return mem_flags(int(a) | int(b));
}

inline void threadgroup_barrier(mem_flags flags, SIM_SITE) {
  sim::sim_barrier(sim::Scope::whole_threadgroup, int(flags), site);
}

inline void simdgroup_barrier(mem_flags flags, SIM_SITE) {
  sim::sim_barrier(sim::Scope::one_simdgroup, int(flags), site);
}

#define SIM_SHUFFLE(name, source_lane)                        \
  template <typename T>                                       \
  sim::LaneValue<T> name(T value, ushort operand, SIM_SITE) { \
    [[maybe_unused]] uint own = sim::own_lane();              \
    return sim::Lane<T>::shuffle(value, source_lane, site);   \
  }

SIM_SHUFFLE(simd_shuffle, operand)
SIM_SHUFFLE(simd_broadcast, operand)
SIM_SHUFFLE(simd_shuffle_xor, own ^ operand)
SIM_SHUFFLE(simd_shuffle_down, own + operand < 32 ? own + operand : own)
SIM_SHUFFLE(simd_shuffle_up, own >= operand ? own - operand : own)

template <typename T>
sim::LaneValue<T> simd_shuffle_and_fill_up(T value, T filling, ushort delta, SIM_SITE) {
  uint own = sim::own_lane();
  T shifted = sim::Lane<T>::shuffle(value, (own - delta) % 32, site);
  T filled = sim::Lane<T>::shuffle(filling, (own - delta) % 32, site);
  return own >= delta ? shifted : filled;
}

template <typename T>
sim::LaneValue<T> simd_broadcast_first(T value, SIM_SITE) {
  return sim::Lane<T>::shuffle(value, 0, site);
}

#define SIM_REDUCTION(name, combine, lanes)                                             \
  template <typename T>                                                                 \
  sim::LaneValue<T> name(T value, SIM_SITE) {                                           \
    return sim::Lane<T>::reduce(value, sim::Combine::combine, sim::Lanes::lanes, site); \
  }

SIM_REDUCTION(simd_sum, sum, all)
SIM_REDUCTION(simd_min, min, all)
SIM_REDUCTION(simd_max, max, all)
SIM_REDUCTION(simd_and, bit_and, all)
SIM_REDUCTION(simd_or, bit_or, all)
SIM_REDUCTION(simd_xor, bit_xor, all)
SIM_REDUCTION(simd_prefix_inclusive_sum, sum, up_to_own)
SIM_REDUCTION(simd_prefix_exclusive_sum, sum, before_own)

inline bool simd_any(bool value, SIM_SITE) {
  return simd_or(uint(value), site);
}

inline bool simd_all(bool value, SIM_SITE) {
  return simd_and(uint(value), site);
}

class simd_vote {
 public:
  using vote_t = ulong;

  explicit simd_vote(vote_t bits) : bits_(bits) {}
  explicit operator vote_t() const { return bits_; }

 private:
  vote_t bits_;
};

inline simd_vote simd_ballot(bool value, SIM_SITE) {
  return simd_vote(simd_or(uint(value) << sim::own_lane(), site));
}

}  // namespace metal
