"""Object stores, the Hub, and what a run keeps in them."""
