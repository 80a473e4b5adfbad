// The host-side numbers that kernels take at run time, so that changing one compiles nothing.
// Shared by the CPU and GPU kernels. backends/settings.py mirrors it, field for field.

struct Confidence {
  float floor;
  float ceiling;
  float entropy_weight;
  float power;
  float bias;
  float top_k;     // 0 is off
  float min_p;     // 0 is off
  int keep_nan;    // instead of reading a NaN confidence as 0.5 and a NaN entropy as 0
  int complement;  // give the failure rate
};

struct Selection {
  float failure_budget;
  float jump_budget;
  float min_progress;
  int stagnation_threshold;
  int max_ponder_steps;  // 0 is off
  int progress_resets;   // Mk1: progress resets stagnation, instead of vetoing its jump
  int stop_count;
};

struct Step {
  Confidence confidence;
  Selection selection;
};

struct Scoring {
  float softcap;  // 0 is off
  float penalty;
  int top_k;    // 0 is off
  float top_p;  // 1 is off
  float min_p;  // 0 is off
  int vocab;
  int output_type;  // of token_probabilities: float32, float16, bfloat16
};

struct Acceptance {
  int ranking;
  int ascending;
  int strict;
  float threshold;
  float factor;
  int count;  // top k, or the cap on a draft
  int stop_count;
};

enum Ranking { kEntropyBound, kFactor, kProduct, kTopK };
enum Reason { kReasonNone, kReasonNormal, kReasonJump, kReasonTerminal };

// Two bits a token, sixteen tokens a word, lowest id first.
enum Mark { kSuppressed = 1, kRepeated = 2, kMarksPerWord = 16 };
