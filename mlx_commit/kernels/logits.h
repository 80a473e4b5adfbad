// Reading one position's logits, with its marks and cutoff applied.
//
// A simdgroup reads a tile in sweeps, and in each sweep a lane takes a chunk of adjacent logits.
// Which lane holds which token depends on the token alone, so results do not depend on where the
// row lies in memory, on the batch or on the threadgroup size.

#include "launch.h"

enum {
  kChunk = 8,
  kSweep = kChunk * kLanes,
  kTile = 1024,  // twice this would overflow the registers
  kPerLane = kTile / kLanes,
  kTilesPerSimdgroup = 2,  // in summarize_tiles, to spread the cost of finding the row
};

template <typename T, typename Marks>
struct Row {
  const MC_IN_DEVICE T* logits;
  Long step;
  int vocab;
  Optional<Marks> marks;
  Long mark_step;
  float penalty;
  float cutoff;
};

template <typename T, typename Marks>
MC_FUNCTION Row<T, Marks> row_of(const MC_IN_DEVICE T* logits, Long step, int vocab,
                                 Optional<Marks> marks, Long mark_step, float penalty,
                                 float cutoff) {
  return Row<T, Marks>{logits, step, vocab, marks, mark_step, penalty, cutoff};
}

// Where the nth element of the first `axes` axes lies.
template <typename Sizes, typename Steps>
MC_FUNCTION Long offset_of(int n, Sizes sizes, Steps steps, int axes) {
  uint rest = uint(n);
  Long offset = 0;
  MC_NO_UNROLL
  for (int axis = axes - 1; axis > 0; --axis) {
    const uint size = uint(sizes[axis]);
    offset += Long(rest % size) * steps[axis];
    rest /= size;
  }
  return offset + Long(rest) * steps[0];
}

// Which of an input's rows serves a position, given its entry in `Given`.
MC_FUNCTION Long row_serving(int position, int run) {
  return run ? Long(uint(position) / uint(run)) : Long(0);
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

// The marks of `token` and of those after it in its word.
template <typename R>
MC_FUNCTION uint marks_from(R row, int token) {
  const uint word = row.marks.values[Long(uint(token) / kMarksPerWord) * row.mark_step];
  return word >> (uint(token) % kMarksPerWord * 2);
}

MC_FUNCTION float marked(float x, uint marks, float penalty) {
  if (marks & kSuppressed) {
    return -infinity();
  }
  return marks & kRepeated ? (x < 0 ? x * penalty : x / penalty) : x;
}

// A lane's logits, of the tile from `start`. Those past the vocabulary are -inf.
template <typename T, typename Marks>
MC_FUNCTION void load_logits(Row<T, Marks> row, int start, int lane, MC_IN_THREAD float* x) {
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

  if (row.marks.given) {
    MC_UNROLL
    for (int i = 0; i < kPerLane; i += kChunk) {
      const int token = token_at(start, lane, i);
      const uint marks = token < row.vocab ? marks_from(row, token) & 0xffffu : 0u;
      if (marks) {
        MC_UNROLL
        for (int j = 0; j < kChunk; ++j) {
          x[i + j] = marked(x[i + j], marks >> (2 * j), row.penalty);
        }
      }
    }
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
  float x = float(row.logits[token * row.step]);
  if (row.marks.given) {
    x = marked(x, marks_from(row, int(token)), row.penalty);
  }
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
