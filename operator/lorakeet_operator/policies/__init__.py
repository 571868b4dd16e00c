"""These policies say when a stage is retried, when a job has run too long, and when its Jobs are removed."""
