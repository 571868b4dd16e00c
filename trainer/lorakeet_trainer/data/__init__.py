"""This package reads a job's data sets, and turns their rows into tokens."""
