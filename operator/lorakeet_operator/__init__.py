"""Runs FineTuneJobs on Kubernetes. `reconcile` decides, `controller` acts."""
