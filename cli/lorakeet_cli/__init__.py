"""The `lorakeet` command."""
