// One thread to an element.

#include "../confidence.h"
#include "open_launch.h"

if (at.x < launch.width) {
  fused[at.x] = mc::fused_confidence(mc::read_settings<mc::Confidence>(launch_words),
                                     float(confidence[at.x]), float(entropy[at.x]));
}
