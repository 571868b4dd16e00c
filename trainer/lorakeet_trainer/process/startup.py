"""Imports the machine-learning libraries at the start of a process."""

import gc
import importlib


def import_libraries() -> None:
    """Imports torch, transformers and peft with the garbage collector paused.

    Their objects live to the end, and the collector would spend a sixth of the start-up walking them.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        importlib.import_module("lorakeet_trainer.compat")
    finally:
        gc.freeze()
        if collecting:
            gc.enable()
