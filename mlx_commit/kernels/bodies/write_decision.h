// The outputs that select_lengths and commit_step share, from their `decision`.

for (int i = group.index; i < canvas; i += group.size) {
  if (decision.jumps) {
    mc::put(commit_ids + i, greedy_ids[i]);
  } else {
    mc::put(commit_ids + i, sampled_ids[i]);
  }
}
if (group.index == 0) {
  mc::put(normal_lengths, decision.normal);
  mc::put(commit_lengths, decision.length);
  jump_rows[0] = decision.jumps && decision.length > 0;
  next_ponder[0] = decision.ponder;
  next_stagnation[0] = decision.stagnation;
}
