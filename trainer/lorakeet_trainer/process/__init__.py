"""The processes of a stage: starting them, their signals and logs, and how ranks talk to each other."""
