// Arrays whose type is known only at run time.
#pragma once

#include "../kernel.h"
#include "floats.h"

namespace mlx_commit::MLX_COMMIT_ISA {

#include "settings.h"

ALWAYS_INLINE int64_t columns(const Tensor& tensor) {
  return tensor.shape[tensor.ndim - 1];
}

template <typename Settings>
ALWAYS_INLINE Settings settings_of(const Task& task) {
  return load<Settings>(task.settings);
}

// The start of a row of an array of known type, or null if the array is absent.
template <typename T>
ALWAYS_INLINE T* row_of(const Tensor& tensor, int64_t row) {
  return tensor.data ? static_cast<T*>(tensor.data) + row * columns(tensor) : nullptr;
}

template <typename T>
ALWAYS_INLINE T& element(const Tensor& tensor, int64_t index) {
  return static_cast<T*>(tensor.data)[index];
}

// Consecutive values of any type.
class Values {
 public:
  // How many values floats() gives at a time.
  static constexpr int kChunk = 256;

  explicit Values(float* data) : data_(data), type_(Type::kFloat32) {}
  explicit Values(const Tensor& tensor, int64_t row = 0) : data_(tensor.data), type_(tensor.type) {
    if (data_) {
      data_ = static_cast<char*>(data_) + row * columns(tensor) * bytes();
    }
  }

  explicit operator bool() const { return data_; }

  int64_t integer(int64_t i) const {
    return type_ == Type::kInt32 ? as<int32_t>()[i] : read<int64_t>(i);
  }
  float real(int64_t i) const { return type_ == Type::kFloat32 ? as<float>()[i] : read<float>(i); }

  // Up to kChunk values as floats, readable to the end of the last vector.
  const float* floats(int64_t begin, int count, float (&buffer)[kChunk]) const {
    const int whole = count / kLanes * kLanes;
    if (type_ == Type::kFloat32 && whole == count) {
      return as<float>() + begin;
    }
    int i = 0;
    for (; type_ == Type::kBfloat16 && i < whole; i += kLanes) {
      store(buffer + i, load_floats(as<Bfloat>() + begin + i));
    }
    for (; type_ == Type::kFloat16 && i < whole; i += kLanes) {
      store(buffer + i, load_floats(as<Half>() + begin + i));
    }
    for (; i < count || i % kLanes; ++i) {
      buffer[i] = i < count ? real(begin + i) : 0;
    }
    return buffer;
  }

  void set_integer(int64_t i, int64_t value) const {
    switch (bytes()) {
      case 1:
        return store(as<int8_t>() + i, static_cast<int8_t>(value));
      case 2:
        return store(as<int16_t>() + i, static_cast<int16_t>(value));
      case 4:
        return type_ == Type::kFloat32 ? store(as<float>() + i, static_cast<float>(value))
                                       : store(as<int32_t>() + i, static_cast<int32_t>(value));
      default:
        return store(as<int64_t>() + i, value);
    }
  }

  void copy_integers(const Values& from, int64_t count) const {
    if (from.type_ == type_) {
      __builtin_memcpy(data_, from.data_, count * bytes());
      return;
    }
    for (int64_t i = 0; i < count; ++i) {
      set_integer(i, from.integer(i));
    }
  }

 private:
  template <typename T>
  T* as() const {
    return static_cast<T*>(data_);
  }

  int bytes() const { return kTypeBytes[static_cast<int>(type_)]; }

  template <typename Result>
  Result read(int64_t i) const {
    switch (type_) {
      case Type::kBool:
      case Type::kUint8:
        return as<uint8_t>()[i];
      case Type::kUint16:
        return as<uint16_t>()[i];
      case Type::kUint32:
        return as<uint32_t>()[i];
      case Type::kUint64:
        return min<uint64_t>(as<uint64_t>()[i], INT64_MAX);
      case Type::kInt8:
        return as<int8_t>()[i];
      case Type::kInt16:
        return as<int16_t>()[i];
      case Type::kInt32:
        return as<int32_t>()[i];
      case Type::kInt64:
        return as<int64_t>()[i];
      case Type::kFloat16:
        return to_float(as<Half>()[i]);
      case Type::kBfloat16:
        return to_float(as<Bfloat>()[i]);
      case Type::kFloat32:
        return as<float>()[i];
      case Type::kFloat64:
        return as<double>()[i];
    }
    __builtin_unreachable();
  }

  void* data_;
  Type type_;
};

struct StopIds {
  const int64_t* ids;
  int count;

  StopIds(const Tensor& tensor, int count)
      : ids(static_cast<const int64_t*>(tensor.data)), count(count) {}

  bool contain(int64_t id) const {
    for (int i = 0; i < count; ++i) {
      if (ids[i] == id) {
        return true;
      }
    }
    return false;
  }
};

}  // namespace mlx_commit::MLX_COMMIT_ISA
