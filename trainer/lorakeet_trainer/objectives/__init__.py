"""The losses that an adapter can be trained with, a file each."""
