// Just enough of MLX's complex type for its utils.h to compile.
#pragma once

template <typename T>
struct complex_t {
  T real, imag;
  constexpr complex_t(T real, T imag) : real(real), imag(imag) {}
};

using complex64_t = complex_t<float>;
