// One threadgroup to a position.

#include "open_filters.h"

MC_SHARED mc::Shortlist room;
MC_IN_GROUP mc::Shortlist* shortlist = &room;
#include "write_cutoff.h"
