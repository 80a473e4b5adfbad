// The shapes and types of MLX arrays, for backends/signatures.py. Python takes longer over these
// than a small kernel takes to run.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <vector>

#include "kernel.h"
#include "mlx/array.h"

namespace mlx_commit {

namespace mx = mlx::core;
namespace nb = nanobind;

inline Type type_of(mx::Dtype dtype) {
  constexpr mx::Dtype kDtypes[] = {
      mx::bool_, mx::uint8, mx::uint16,  mx::uint32,   mx::uint64,  mx::int8,    mx::int16,
      mx::int32, mx::int64, mx::float16, mx::bfloat16, mx::float32, mx::float64, mx::complex64};
  return Type(std::find(std::begin(kDtypes), std::end(kDtypes), dtype) - kDtypes);
}

// A cast would look the type up on each call.
inline bool is_array(nb::handle object) {
  static const nb::handle array_type = nb::type<mx::array>();
  return object.type().is(array_type) && nb::inst_ready(object);
}

inline const mx::array& as_array(nb::handle object) {
  return is_array(object) ? *nb::inst_ptr<mx::array>(object) : nb::cast<const mx::array&>(object);
}

// As python_signature in backends/signatures.py.
inline nb::bytes signature(nb::tuple operands) {
  std::vector<int32_t> numbers;
  numbers.reserve(64);
  for (nb::handle operand : operands) {
    if (operand.is_none()) {
      numbers.push_back(-1);
      continue;
    }
    const auto& array = as_array(operand);
    numbers.push_back(static_cast<int32_t>(type_of(array.dtype())));
    numbers.push_back(static_cast<int32_t>(array.ndim()));
    numbers.insert(numbers.end(), array.shape().begin(), array.shape().end());
  }
  return nb::bytes(numbers.data(), numbers.size() * sizeof(int32_t));
}

struct Form {
  uint8_t type;
  uint8_t axes;  // how many of the first operand's it has, or 0 if its shape is not checked
  uint8_t optional;
};

// Bool, integer or float.
inline int kind_of(Type type) {
  return (type > Type::kBool) + (type > Type::kInt64) + (type > Type::kFloat64);
}

inline bool is_ordinary(nb::tuple operands, nb::bytes forms) {
  const auto* form = static_cast<const Form*>(forms.data());
  const mx::array* first = nullptr;
  for (nb::handle operand : operands) {
    const auto [type, axes, optional] = *form++;
    if (operand.is_none() && optional) {
      continue;
    }
    if (!is_array(operand)) {
      return false;
    }
    const mx::array* array = &as_array(operand);
    first = first ? first : array;
    const mx::Shape& shape = array->shape();
    if (kind_of(type_of(array->dtype())) != kind_of(Type(type)) ||
        (axes && (shape.size() != axes ||
                  !std::equal(shape.begin(), shape.end(), first->shape().begin())))) {
      return false;
    }
  }
  return true;
}

}  // namespace mlx_commit
