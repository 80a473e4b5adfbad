// Shuffles, reductions and scans across a simdgroup.
#include <algorithm>
#include <bit>
#include <cmath>

#include "failure.h"
#include "scheduler.h"

namespace sim {
namespace {

unsigned combine_floats(float a, float b, Combine combine) {
  float result = combine == Combine::sum   ? a + b
                 : combine == Combine::min ? std::fmin(a, b)
                                           : std::fmax(a, b);
  return std::bit_cast<unsigned>(result);
}

unsigned combine_bits(unsigned a, unsigned b, Scalar type, Combine combine) {
  if (type == Scalar::float32) {
    return combine_floats(std::bit_cast<float>(a), std::bit_cast<float>(b), combine);
  }
  bool less = type == Scalar::int32 ? static_cast<int>(a) < static_cast<int>(b) : a < b;
  switch (combine) {
    case Combine::sum:
      return a + b;
    case Combine::min:
      return less ? a : b;
    case Combine::max:
      return less ? b : a;
    case Combine::bit_and:
      return a & b;
    case Combine::bit_or:
      return a | b;
    case Combine::bit_xor:
      return a ^ b;
  }
}

// A tree, as hardware would use: rounded float prefix sums need not be monotonic.
void scan(Exchange& exchanged, Scalar type, Combine combine) {
  auto& values = exchanged.values;
  for (unsigned distance = 1; distance < exchanged.width; distance *= 2) {
    for (unsigned lane = exchanged.width - 1; lane >= distance; --lane) {
      values[lane] = combine_bits(values[lane - distance], values[lane], type, combine);
    }
  }
}

// Pairs lanes differently from scan, so that a float total need not equal the last prefix sum.
void reduce(Exchange& exchanged, Scalar type, Combine combine) {
  auto& values = exchanged.values;
  for (unsigned distance = kSimdWidth / 2; distance > 0; distance /= 2) {
    for (unsigned lane = 0; lane < distance && lane + distance < exchanged.width; ++lane) {
      values[lane] = combine_bits(values[lane], values[lane + distance], type, combine);
    }
  }
}

}  // namespace

unsigned sim_shuffle(unsigned bits, unsigned lane, Site site) {
  const Exchange& exchanged = exchange(bits, site);
  if (lane >= exchanged.width) {
    fail("shuffle from inactive lane %u at line %d", lane, site.line);
  }
  return exchanged.values[lane];
}

unsigned sim_reduce(unsigned bits, Scalar type, Combine combine, Lanes lanes, Site site) {
  Exchange& exchanged = exchange(bits, site);
  if (!exchanged.combined) {
    (lanes == Lanes::all ? reduce : scan)(exchanged, type, combine);
    exchanged.combined = true;
  }
  unsigned own = current_thread() % kSimdWidth;
  switch (lanes) {
    case Lanes::all:
      return exchanged.values[0];
    case Lanes::up_to_own:
      return exchanged.values[own];
    case Lanes::before_own:
      return own == 0 ? 0 : exchanged.values[own - 1];
  }
}

}  // namespace sim
