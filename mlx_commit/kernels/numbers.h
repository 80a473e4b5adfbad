// Scalar helpers that behave alike in both languages.

enum { kLargestInt = 0x7fffffff };

MC_FUNCTION float infinity() {
  return same_bits<float>(0x7f800000u);
}

MC_FUNCTION float not_a_number() {
  return same_bits<float>(0x7fc00000u);
}

MC_FUNCTION float largest_float() {
  return same_bits<float>(0x7f7fffffu);
}

MC_FUNCTION float smallest_normal() {
  return same_bits<float>(0x00800000u);
}

MC_FUNCTION bool is_finite(float x) {
  return x >= -largest_float() && x <= largest_float();
}

MC_FUNCTION bool is_nan(float x) {
  return x != x;
}

// In these three, a NaN `value` stays NaN.
template <typename T>
MC_FUNCTION T at_least(T value, T low) {
  return value < low ? low : value;
}

template <typename T>
MC_FUNCTION T at_most(T value, T high) {
  return value > high ? high : value;
}

template <typename T>
MC_FUNCTION T within(T value, T low, T high) {
  return at_most(at_least(value, low), high);
}

MC_FUNCTION int rounded_up(float x) {
  return int(x) + (float(int(x)) < x ? 1 : 0);
}

MC_FUNCTION int count_bits(uint word) {
  word -= word >> 1 & 0x55555555u;
  word = (word & 0x33333333u) + (word >> 2 & 0x33333333u);
  return int(((word + (word >> 4)) & 0x0f0f0f0fu) * 0x01010101u >> 24);
}

// A length or counter of any integer type.
template <typename T>
MC_FUNCTION Long as_count(T value) {
  return value > T(0) && Long(value) < 0 ? Long(~Ulong(0) >> 1) : Long(value);
}

template <typename T, typename Value>
MC_FUNCTION void put(MC_IN_DEVICE T* target, Value value) {
  *target = T(value);
}

// log(x), given x - 1 too, which holds the precision that x lacks near 1. For x in (0, 1].
MC_FUNCTION float log_below_one(float x, float less_one) {
  const float v = less_one;
  return v > -1.0f / 64 ? v * (1 - v * (0.5f - v * (1.0f / 3 - v * 0.25f))) : precise_log(x);
}

// An integer that orders as the float does, without its `dropped` lowest bits. Both zeros give 0.
MC_FUNCTION int order_key(float x, int dropped) {
  const int bits = same_bits<int>(x);
  const int magnitude = (bits & kLargestInt) >> dropped;
  return bits < 0 ? -magnitude : magnitude;
}

MC_FUNCTION float from_order_key(int key, int dropped) {
  const uint magnitude = uint(key < 0 ? -key : key) << dropped;
  return same_bits<float>(key < 0 ? magnitude | 0x80000000u : magnitude);
}
