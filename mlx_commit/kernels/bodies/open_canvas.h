// How a kernel starts that gives each row of [batch, canvas] arrays a threadgroup.

#include "../group.h"

MC_SHARED mc::Scratch scratch;
const mc::Group group = mc::group_of(at, &scratch);
const int canvas = launch.width;
