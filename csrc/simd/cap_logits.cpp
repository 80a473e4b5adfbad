#include "contract.h"
#include "elementary.h"

namespace mlx_commit::MLX_COMMIT_ISA {

void cap_logits(const CapLogitsCall& call) {
  const float softcap = call.settings(0).softcap;
  const float inverse_cap = 1 / softcap, scale = softcap * kTanhUnit;
  float buffer[Values::kChunk], capped[Values::kChunk];
  for (int64_t start = call.begin; start < call.end; start += Values::kChunk) {
    const int count = min<int64_t>(Values::kChunk, call.end - start);
    const float* logits = call.logits[start].floats(0, count, buffer);
    for (int i = 0; i < count; i += kLanes) {
      store(capped + i, any_tanh(load_floats(logits + i) * inverse_cap) * scale);
    }
    __builtin_memcpy(call.capped.at<float>(start), capped, count * sizeof(float));
  }
}

}  // namespace mlx_commit::MLX_COMMIT_ISA
