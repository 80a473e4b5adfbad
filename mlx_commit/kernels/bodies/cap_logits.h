// One thread to an element.

if (at.x < launch.width) {
  const float level = mc::within(float(logits[at.x]) / settings.softcap, -20.0f, 20.0f);
  capped[at.x] = settings.softcap * mc::precise_tanh(level);
}
