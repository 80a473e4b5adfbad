// How a kernel starts whose rows are positions of the logits. Any input may be strided.

#include "../softmax.h"
#include "open_launch.h"

const mc::Scoring settings = mc::read_settings<mc::Scoring>(launch_words);
const float row_temperature =
    temperature[mc::row_serving(at.row, launch.given.temperature) * temperature_strides[0]];
const float row_cutoff =
    launch.given.cutoff
        ? float(cutoff[mc::offset_of(at.row, &cutoff_shape[0], &cutoff_strides[0], cutoff_ndim)])
        : -mc::infinity();
const auto row_marks = mc::if_given(launch.given.marks, marks,
                                    mc::row_serving(at.row, launch.given.marks) * marks_strides[0]);
const auto row = mc::row_of(
    logits + mc::offset_of(at.row, &logits_shape[0], &logits_strides[0], logits_ndim - 1),
    logits_strides[logits_ndim - 1], launch.width, row_marks, marks_strides[1], settings.penalty,
    row_cutoff);
