"""The forms in which frozen weights are stored, and the places where they wait."""
