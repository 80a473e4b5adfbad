"""The `mlx-commit` command, one module per subcommand."""
