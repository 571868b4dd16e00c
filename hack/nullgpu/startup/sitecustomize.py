"""Sets up each Python process that starts under `nullgpu`, including the trainer's workers."""

import os
import sys

# .venv comes last, so that it supplies everything but the CUDA build of torch.
sys.path.append(os.environ["NULLGPU_PACKAGES"])

from hack.nullgpu.patches import install

install()
