"""Each format makes a bundle from a finished run, and knows nothing of where it is published."""
