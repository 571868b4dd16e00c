"""The stages of a job. Importing this package imports no torch."""
