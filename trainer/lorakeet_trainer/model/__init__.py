"""The base model and its adapters: loading them, and running them."""
