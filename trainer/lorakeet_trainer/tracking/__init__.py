"""This package sends a run's metrics to experiment trackers."""
