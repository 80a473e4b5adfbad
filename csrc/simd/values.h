// Arrays whose type is known only at run time.
#pragma once

#include "../kernel.h"
#include "floats.h"

namespace mlx_commit::MLX_COMMIT_ISA {

ALWAYS_INLINE int64_t columns(const Tensor& tensor) {
  return tensor.shape[tensor.ndim - 1];
}

// Consecutive values of any type.
class Values {
 public:
  // How many values floats() gives at a time.
  static constexpr int kChunk = 256;

  explicit Values(float* data) : data_(data), type_(Type::kFloat32) {}
  Values(void* data, Type type) : data_(data), type_(type) {}

  explicit operator bool() const { return data_; }

  int64_t integer(int64_t i = 0) const {
    return type_ == Type::kInt32 ? as<int32_t>()[i] : read<int64_t>(i);
  }
  float real(int64_t i = 0) const {
    return type_ == Type::kFloat32 ? as<float>()[i] : read<float>(i);
  }

  // Up to kChunk values as floats, readable to the end of the last vector.
  const float* floats(int64_t begin, int count, float (&buffer)[kChunk]) const {
    const int whole = count / kLanes * kLanes;
    if (type_ == Type::kFloat32 && whole == count) {
      return as<float>() + begin;
    }
    int i = 0;
    for (; type_ == Type::kFloat32 && i < whole; i += kLanes) {
      store(buffer + i, load_floats(as<float>() + begin + i));
    }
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

  void prefetch(int64_t begin, int count) const {
    for (int64_t byte = begin * bytes(); byte < (begin + count) * bytes() + 63; byte += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data_) + byte));
    }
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
      case Type::kComplex64:
        break;
    }
    __builtin_unreachable();
  }

  void* data_;
  Type type_;
};

enum Extent { kPosition, kRow, kRun, kShared };

// An input or an output, as entries that each serve an equal run of a launch's units.
class Operand {
 public:
  const Tensor& tensor;
  int64_t run = 1;
  int64_t length = 0;  // of an entry, and 0 if the operand is absent

  Operand(const Tensor& tensor, Extent extent, int64_t units) : tensor(tensor) {
    if (tensor.data) {
      const int64_t entries = extent == kPosition                 ? units
                              : extent == kShared                 ? 1
                              : extent == kRun && tensor.ndim > 1 ? tensor.size / columns(tensor)
                                                                  : tensor.shape[0];
      run = units / entries;
      length = tensor.size / entries;
    }
  }

  explicit operator bool() const { return tensor.data; }

  // The entry that serves a unit, or null if the operand is absent.
  template <typename T>
  T* at(int64_t unit) const {
    return static_cast<T*>(tensor.data) + start(unit);
  }

  Values operator[](int64_t unit) const {
    const int bytes = kTypeBytes[static_cast<int>(tensor.type)];
    return {static_cast<char*>(tensor.data) + start(unit) * bytes, tensor.type};
  }

  // Gives a setting this unit's own value, if the operand is there.
  void apply_to(float& setting, int64_t unit) const {
    setting = *this ? (*this)[unit].real() : setting;
  }
  void apply_to(int& setting, int64_t unit) const {
    setting = *this ? min<int64_t>(max<int64_t>((*this)[unit].integer(), -1), INT32_MAX) : setting;
  }

 private:
  int64_t start(int64_t unit) const { return (run == 1 ? unit : unit / run) * length; }
};

struct StopIds {
  Values ids;
  int64_t count;

  StopIds(const Operand& stop_ids, int64_t row) : ids(stop_ids[row]), count(stop_ids.length) {}

  bool contain(int64_t id) const {
    for (int64_t i = 0; i < count; ++i) {
      if (ids.integer(i) == id) {
        return true;
      }
    }
    return false;
  }
};

}  // namespace mlx_commit::MLX_COMMIT_ISA
