// The inputs of one value a row that select_lengths and commit_step share.

const mc::RowState state = {
    canvas, mc::length_limit(mc::if_given(launch.given.remaining, remaining, at.row), canvas),
    mc::is_set(mc::if_given(launch.given.active, active, at.row), 0), mc::as_count(ponder[at.row]),
    mc::as_count(stagnation[at.row])};
const auto valid = mc::if_given(launch.given.valid_mask, valid_mask, start);
