"""This package runs FineTuneJobs on Kubernetes. `reconcile` decides what to do, and `controller` does it."""
