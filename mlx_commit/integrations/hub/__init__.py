"""Finding, fetching and reading a checkpoint."""
