// Reading one position's logits, with its edits and cutoff applied.
//
// A simdgroup reads a tile in sweeps, and in each sweep a lane takes a chunk of adjacent logits.
// Which lane holds which token depends on the token alone, so results do not depend on where the
// row lies in memory, on the batch or on the threadgroup size.

#include "edits.h"

enum {
  kChunk = 8,
  kSweep = kChunk * kLanes,
  kPerLane = kTile / kLanes,
};

template <typename T>
struct Row {
  const MC_IN_DEVICE T* logits;
  Long step;
  int vocab;
  TokenEdits edits;
  float cutoff;
  // At most one is not 0: the softcap that comes as logits are read, or as they are weighed.
  float first_cap;
  float softcap;
};

template <typename T>
MC_FUNCTION Row<T> row_of(Strided<T> logits, int vocab, TokenEdits edits, float cutoff,
                          float softcap) {
  const bool adjusts = edits.adjusted.given && edits.adjusted_ids.values[0] < kLargestInt;
  edits.adjusted.given = adjusts;
  edits.adjusted.length = adjusts ? edits.adjusted.length : 0;
  const float first_cap = adjusts ? softcap : 0.0f;
  return Row<T>{logits.values, logits.step, vocab, edits, cutoff, first_cap, softcap - first_cap};
}

// The model's own logits, under the softcap alone.
template <typename T>
MC_FUNCTION Row<T> unedited(Row<T> row) {
  row.edits.allowed = absent(row.edits.allowed);
  row.edits.suppressed = absent(row.edits.suppressed);
  row.edits.adjusted = absent(row.edits.adjusted);
  const float softcap = row.first_cap + row.softcap;
  return Row<T>{row.logits, row.step, row.vocab, row.edits, -infinity(), 0, softcap};
}

MC_FUNCTION float capped(float x, float softcap) {
  const float level = precise_tanh(within(x * (1 / softcap), -20.0f, 20.0f));
  return x == -infinity() ? x : softcap * level;
}

// The token that is a lane's ith, of those from `start`.
MC_FUNCTION int token_at(int start, int lane, int i) {
  return start + lane * kChunk + (i / kChunk * kSweep + i % kChunk);
}

template <typename T>
MC_FUNCTION bool is_aligned(const MC_IN_DEVICE T* pointer) {
  return (reinterpret_cast<Ulong>(pointer) & 15) == 0;
}

template <typename T>
MC_FUNCTION uint4 load_16_bytes(const MC_IN_DEVICE T* from) {
  return *reinterpret_cast<const MC_IN_DEVICE uint4*>(from);
}

MC_FUNCTION void unpack(const MC_IN_DEVICE float*, uint word, MC_IN_THREAD float* x) {
  x[0] = same_bits<float>(word);
}

MC_FUNCTION void unpack(const MC_IN_DEVICE Half*, uint word, MC_IN_THREAD float* x) {
  x[0] = float(same_bits<Half>(ushort(word)));
  x[1] = float(same_bits<Half>(ushort(word >> 16)));
}

MC_FUNCTION void unpack(const MC_IN_DEVICE Bfloat*, uint word, MC_IN_THREAD float* x) {
  x[0] = same_bits<float>(word << 16);
  x[1] = same_bits<float>(word & 0xffff0000u);
}

template <typename T>
MC_FUNCTION float edited_logit(Row<T> row, int token) {
  const bool is_barred = token >= row.vocab || barred_from(row.edits, token) & 1;
  float x = is_barred ? -infinity() : float(row.logits[token * row.step]);
  if (row.first_cap != 0) {
    x = capped(x, row.first_cap);
  }
  return bits_from(row.edits.adjusted, token) & 1 ? adjusted_logit(row.edits, token, x) : x;
}

template <typename T>
MC_FUNCTION void apply_edits(Row<T> row, int start, int lane, MC_IN_THREAD float* x) {
  uint barred = 0;
  uint adjusted = 0;
  MC_UNROLL
  for (int i = 0; i < kPerLane; i += kChunk) {
    barred |= (barred_from(row.edits, token_at(start, lane, i)) & 0xffu) << i;
    adjusted |= (bits_from(row.edits.adjusted, token_at(start, lane, i)) & 0xffu) << i;
  }
  if (row.first_cap != 0) {
    MC_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      x[i] = capped(x[i], row.first_cap);
    }
  }
  if (barred) {
    MC_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      x[i] = barred >> i & 1 ? -infinity() : x[i];
    }
  }
  // A loop over the few that are set keeps one copy of the search, and `x` in registers.
  MC_NO_UNROLL
  while (adjusted) {
    const int own = 31 - leading_zeros(adjusted);
    adjusted ^= 1u << own;
    const float logit = edited_logit(row, token_at(start, lane, own));
    MC_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      x[i] = i == own ? logit : x[i];
    }
  }
}

// A lane's logits, of the tile from `start`. Those past the vocabulary are -inf.
template <typename T>
MC_FUNCTION void load_logits(Row<T> row, int start, int lane, MC_IN_THREAD float* x) {
  const bool is_dense = row.step == 1 && start + kTile <= row.vocab;
  if (is_dense && is_aligned(row.logits)) {
    const int per_word = 4 / int(sizeof(T));
    const MC_IN_DEVICE T* first = row.logits + token_at(start, lane, 0);
    MC_UNROLL
    for (int i = 0; i < kPerLane; i += 4 * per_word) {
      const uint4 words = load_16_bytes(first + token_at(0, 0, i));
      unpack(first, words.x, x + i);
      unpack(first, words.y, x + i + per_word);
      unpack(first, words.z, x + i + 2 * per_word);
      unpack(first, words.w, x + i + 3 * per_word);
    }
  } else if (is_dense) {
    // Most rows of an odd vocabulary. Constant offsets save the address arithmetic below.
    const MC_IN_DEVICE T* first = row.logits + token_at(start, lane, 0);
    MC_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      x[i] = float(first[token_at(0, 0, i)]);
    }
  } else {
    MC_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      const int token = token_at(start, lane, i);
      x[i] = token < row.vocab ? float(row.logits[token * row.step]) : -infinity();
    }
  }

  if (row.edits.allowed.given || row.edits.suppressed.given || row.edits.adjusted.given) {
    apply_edits(row, start, lane, x);
  }
  if (row.cutoff > -infinity()) {
    MC_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      x[i] = x[i] < row.cutoff ? -infinity() : x[i];
    }
  }
}

template <typename R>
MC_FUNCTION float logit_at(R row, Long token) {
  if (token < 0 || token >= row.vocab) {
    return -infinity();
  }
  const float x = edited_logit(row, int(token));
  return x < row.cutoff ? -infinity() : x;
}

template <typename T>
struct alignas(16) Chunk {
  T values[kChunk];
};

// The counterpart of load_logits, for one tile of a contiguous row.
template <typename T>
MC_FUNCTION void store_tile(MC_IN_DEVICE T* row, int vocab, int start, int lane,
                            const MC_IN_THREAD float* x) {
  MC_UNROLL
  for (int i = 0; i < kPerLane; i += kChunk) {
    const int token = token_at(start, lane, i);
    Chunk<T> chunk;
    MC_UNROLL
    for (int j = 0; j < kChunk; ++j) {
      chunk.values[j] = T(x[i + j]);
    }
    if (is_aligned(row) && token + kChunk <= vocab) {
      *reinterpret_cast<MC_IN_DEVICE Chunk<T>*>(row + token) = chunk;
    } else {
      MC_UNROLL
      for (int j = 0; j < kChunk; ++j) {
        if (token + j < vocab) {
          row[token + j] = chunk.values[j];
        }
      }
    }
  }
}
