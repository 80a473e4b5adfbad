// What precedes every kernel: MLX's own prelude, and what translate.py's edits refer to.
#pragma once

#include "mlx/backend/metal/kernels/utils.h"

namespace sim {

template <typename Pointer>
Pointer buffer(int index) {
  return (Pointer)sim_buffer(index);
}

inline uint attribute_uint(Attribute attribute) {
  return sim_attribute(attribute, 0);
}

inline uint3 attribute_uint3(Attribute attribute) {
  return {sim_attribute(attribute, 0), sim_attribute(attribute, 1), sim_attribute(attribute, 2)};
}

#ifdef SIM_LINT

// OpenCL allows threadgroup variables only in kernels, and its kernels cannot be templates.
#define SIM_THREADGROUP(Type, name) threadgroup Type& name = *sim::buffer<threadgroup Type*>(0)

#else

#define SIM_THREADGROUP(Type, name) \
  static Type name;                 \
  sim::sim_declare_threadgroup(ulong(&name), sizeof(name), ulong(#name))

// UBSan does not check the alignment of a struct that is copied whole, which is what a wide load
// is. So the cast that makes the pointer is checked instead.
template <typename Pointer>
struct Aligned;

template <typename T>
struct Aligned<T*> {
  template <typename From>
  explicit Aligned(From from) : pointer((T*)from) {
    if (ulong(pointer) % alignof(T) != 0) {
      sim_misaligned(ulong(pointer), alignof(T));
    }
  }
  operator T*() const { return pointer; }

  T* pointer;
};

template <typename Pointer, typename From>
Pointer aligned_cast(From from) {
  return Aligned<Pointer>(from);
}

#endif

}  // namespace sim
