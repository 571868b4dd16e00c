"""This package is the `lorakeet` command."""
