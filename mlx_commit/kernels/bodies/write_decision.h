// The outputs that select_lengths and commit_step share, from their `decision`.

for (int i = group.index; i < canvas; i += group.size) {
  if (decision.jumps) {
    mc::put(commit_ids + start + i, greedy_ids[start + i]);
  } else {
    mc::put(commit_ids + start + i, sampled_ids[start + i]);
  }
}
if (group.index == 0) {
  mc::put(normal_lengths + at.row, decision.normal);
  mc::put(commit_lengths + at.row, decision.length);
  jump_rows[at.row] = decision.jumps && decision.length > 0;
  next_ponder[at.row] = decision.ponder;
  next_stagnation[at.row] = decision.stagnation;
}
