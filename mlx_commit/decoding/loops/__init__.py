"""The stepping core, and for each loop what a pass shows the model and how a row advances."""
