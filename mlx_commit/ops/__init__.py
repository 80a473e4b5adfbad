"""The public ops: validation, documentation, and a dispatch."""
