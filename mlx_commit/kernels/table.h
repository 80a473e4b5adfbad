// The lists of ids that mark_tokens turns into a table of adjustments.

#include "launch.h"

template <typename Recent, typename Biased>
struct Lists {
  Optional<Recent> recent_ids;
  Optional<Biased> bias_ids;
  const MC_IN_DEVICE float* biases;
  int vocab;
};

template <typename Recent, typename Biased>
MC_FUNCTION Lists<Recent, Biased> lists_of(Optional<Recent> recent_ids, Optional<Biased> bias_ids,
                                           const MC_IN_DEVICE float* biases, int vocab) {
  return Lists<Recent, Biased>{recent_ids, bias_ids, biases, vocab};
}

struct Listed {
  int token;
  float bias;
  int occurrences;
};

// The recent ids come first. Padding stands for the last token, and does nothing to it.
template <typename L>
MC_FUNCTION Listed listed_at(L lists, int i) {
  const int biased = i - lists.recent_ids.length;
  Long id = -1;
  if (biased < 0) {
    id = Long(lists.recent_ids.values[i]);
  } else if (lists.bias_ids.given) {
    id = Long(lists.bias_ids.values[biased]);
  }
  if (id < 0 || id >= lists.vocab) {
    return Listed{lists.vocab - 1, 0, 0};
  }
  return Listed{int(id), biased < 0 ? 0.0f : lists.biases[biased], biased < 0 ? 1 : 0};
}

// Sets a token's bit, if it is among the `size` words of a mask that start at the token `first`.
MC_FUNCTION void mark(MC_IN_GROUP Counter* window, int size, Long first, Long token) {
  if (token >= first && token < first + size * kMaskWord) {
    counter_or(window + (token - first) / kMaskWord, 1u << uint(token % kMaskWord));
  }
}
