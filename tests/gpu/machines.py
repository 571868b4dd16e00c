"""The GPUs that the tests have, and processes that see other ones."""

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from hack.nullgpu import driver

GPUS = torch.cuda.device_count() if torch.cuda.is_available() else 0
ONE_GPU = ("--processes", 1)
TWO_GPUS = ("--processes", 2)

needs_two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
needs_null_gpu = pytest.mark.skipif(not driver.is_loaded(), reason="needs the null GPU")
needs_real_gpu = pytest.mark.skipif(driver.is_loaded(), reason="needs a real GPU")


@contextmanager
def other_machine(**variables):
    """Yields a function that makes calls in one new process, which starts with these environment variables.

    CUDA reads its variables once, and a process takes seconds to import the libraries, so it serves many calls.
    """
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, importlib.import_module, ["tests.support.models"]) as pool:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            pool.submit(os.getpid).result()
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()
