// One thread to an element.

#include "../confidence.h"

if (at.x < launch.width) {
  fused[at.x] = mc::fused_confidence(settings, float(confidence[at.x]), float(entropy[at.x]));
}
