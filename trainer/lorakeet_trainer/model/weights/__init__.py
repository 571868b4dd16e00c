"""The formats in which frozen weights are stored, and how they are offloaded or sharded."""
