// What every kernel is told about its launch. backends/gpu/plans.py writes it as words: a Launch,
// and a Binding for each input and each output. The record of settings is an input of its own.

#include "numbers.h"

struct Launch {
  int rows;
  int width;
};

// Both are 0 for an absent input.
struct Binding {
  int run;     // how many of the launch's rows an entry serves
  int length;  // of an entry
};

template <typename Record>
MC_FUNCTION Record read_record(const MC_IN_DEVICE uint* words) {
  return *reinterpret_cast<const MC_IN_DEVICE Record*>(words);
}

MC_FUNCTION Binding binding(const MC_IN_DEVICE uint* words, int slot) {
  return read_record<Binding>(words + (sizeof(Launch) + slot * sizeof(Binding)) / sizeof(uint));
}

// A thread's place. A row has one or more whole threadgroups, each of whole simdgroups.
struct Place {
  int row;
  int x;      // in the row
  int index;  // in the threadgroup
  int lane;   // in the simdgroup
  int group_size;
};

MC_FUNCTION Place place(uint row, uint x, uint group_size, uint lane) {
  return Place{int(row), int(x), int(x & (group_size - 1)), int(lane), int(group_size)};
}

MC_FUNCTION int entry_number(Binding binding, int row) {
  return binding.run > 1 ? int(uint(row) / uint(binding.run)) : row * binding.run;
}

template <typename T>
MC_FUNCTION MC_IN_DEVICE T* entry(MC_IN_DEVICE T* data, Binding binding, int row) {
  return data + Long(entry_number(binding, row)) * binding.length;
}

template <typename T>
struct Optional {
  const MC_IN_DEVICE T* values;
  bool given;
  int length;
  int run;
};

template <typename T>
MC_FUNCTION Optional<T> optional(const MC_IN_DEVICE T* data, Binding binding, int row) {
  return Optional<T>{entry(data, binding, row), binding.run != 0, binding.length, binding.run};
}

template <typename T>
MC_FUNCTION Optional<T> absent(Optional<T> operand) {
  return Optional<T>{operand.values, false, 0, 0};
}

// The entry of a later position of the same batch row.
template <typename T>
MC_FUNCTION Optional<T> later(Optional<T> operand, int steps) {
  operand.values += operand.run == 1 ? Long(steps) * operand.length : 0;
  return operand;
}

// An absent mask is set everywhere.
template <typename T>
MC_FUNCTION bool is_set(Optional<T> mask, int i) {
  return !mask.given || bool(mask.values[i]);
}

// A setting, or the row's own value of it.
MC_FUNCTION float by_row(Optional<float> own, float setting) {
  return own.given ? own.values[0] : setting;
}

template <typename T>
MC_FUNCTION int by_row(Optional<T> own, int setting) {
  return own.given ? int(within(as_count(own.values[0]), Long(-1), Long(kLargestInt))) : setting;
}

// An entry of one or two axes that is read where it lies.
template <typename T>
struct Strided {
  const MC_IN_DEVICE T* values;
  bool given;
  Long step;
  Long row_step;
  int rows;
};

template <typename T, typename Sizes, typename Steps>
MC_FUNCTION Strided<T> strided(const MC_IN_DEVICE T* data, Binding binding, int row, Sizes sizes,
                               Steps steps, int axes, int entry_axes) {
  uint rest = uint(entry_number(binding, row));
  Long offset = 0;
  MC_NO_UNROLL
  for (int axis = axes - entry_axes - 1; axis > 0; --axis) {
    const uint size = uint(sizes[axis]);
    offset += Long(rest % size) * steps[axis];
    rest /= size;
  }
  return Strided<T>{data + offset + Long(rest) * steps[0], binding.run != 0, steps[axes - 1],
                    steps[axes - 2], sizes[axes - 2]};
}
