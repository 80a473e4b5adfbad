// Stop tokens.

#include "group.h"

template <typename T>
MC_FUNCTION bool is_stop(Optional<T> stops, Long token) {
  bool found = false;
  for (int i = 0; i < stops.length; ++i) {
    found |= Long(stops.values[i]) == token;
  }
  return found;
}

// The first of `length` tokens that is a stop, or `length`.
template <typename Stops, typename Ids>
MC_FUNCTION int first_stop(Group group, Stops stops, Ids ids, int length) {
  int first = length;
  for (int i = group.index; i < first; i += group.size) {
    first = is_stop(stops, Long(ids[i])) ? i : first;
  }
  return group_min(group, first);
}

// Shortens `length` to end with the first stop that it covers. `positions` numbers the columns.
template <typename Stops, typename Ids, typename Positions>
MC_FUNCTION Long through_first_stop(Group group, Stops stops, Ids ids,
                                    Optional<Positions> positions, int canvas, Long length) {
  Long first = canvas;
  for (int i = group.index; i < canvas; i += group.size) {
    const Long position = positions.given ? as_count(positions.values[i]) : Long(i);
    if (position < at_most(length, first) && is_stop(stops, Long(ids[i]))) {
      first = position;
    }
  }
  first = group_min_long(group, first);
  return first < canvas ? first + 1 : length;
}
