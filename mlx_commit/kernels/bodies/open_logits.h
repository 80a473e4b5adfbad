// How a kernel starts whose rows are positions of the logits.

#include "../softmax.h"

const mc::TokenEdits edits = {allowed, suppressed, adjusted, adjusted_ids, adjustments};
const auto row =
    mc::row_of(logits, launch.width, edits, mc::by_row(cutoff, -mc::infinity()), settings.softcap);
