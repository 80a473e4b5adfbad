// One threadgroup to a position, for top_tokens and then for find_cutoff.

#include "open_filters.h"
#include "top_tokens.h"

// The leaders are written, and threadgroup memory has no room for a second list.
mc::group_barrier();
MC_IN_GROUP mc::Shortlist* shortlist = &candidates.above;
#include "write_cutoff.h"
