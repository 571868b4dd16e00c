"""The page by which people judge a run."""
