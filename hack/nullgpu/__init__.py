"""The null GPU, which runs the CUDA build of torch on a machine that has no GPU."""
