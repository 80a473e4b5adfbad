// The inputs of one value a row that select_lengths and commit_step share.

const mc::RowState state = {canvas, mc::length_limit(remaining, canvas), mc::is_set(active, 0),
                            mc::as_count(ponder[0]), mc::as_count(stagnation[0])};
