"""What a run keeps in storage."""
