"""Runs the command line in a process that SIGKILLs itself at a chosen point."""

import multiprocessing
import os
import shutil
import signal
import tempfile
from pathlib import Path

from lorakeet_cli.main import main
from lorakeet_trainer.local import train_job  # noqa: F401  (imported once, by the fork server)
from lorakeet_trainer.model.policy import Policy
from lorakeet_trainer.storage.checkpoints import Checkpoints
from lorakeet_trainer.storage.store import Store

TRAINING = ((Policy, "logprobs"), (Store, "write"), (Store, "create"), (Store, "delete"))


def run_until(manifest, fatal, trace, points=TRAINING):
    """The points are the calls of these methods. Their names go to `trace`."""
    tempfile.tempdir, passed = str(manifest.parent), []
    # Uploads at once, so that the points come in a fixed order.
    Checkpoints.save_in_background = Checkpoints.save

    def guard(owner, name):
        original = getattr(owner, name)

        def guarded(self, first, *rest, **named):
            passed.append(f"{name} {first if owner is Store else ''}")
            Path(trace).write_text("\n".join(passed))
            if len(passed) == fatal:
                if name == "write" and first.startswith("checkpoints/"):  # as on a store without atomic writes
                    content = rest[0] if isinstance(rest[0], bytes) else rest[0].read_bytes()
                    original(self, first, content[: len(content) // 2])
                os.kill(os.getpid(), signal.SIGKILL)
            return original(self, first, *rest, **named)

        setattr(owner, name, guarded)

    for owner, name in points:
        guard(owner, name)
    raise SystemExit(main(["run", str(manifest), "--json"]))


def exit_code(project, spec, fatal):
    """Runs a job from its start until that micro-batch, write or delete."""
    shutil.rmtree(project.folder / "out", ignore_errors=True)
    return exit_code_at(project, spec, fatal, TRAINING)


def exit_code_at(project, spec, fatal, points):
    """Runs a job until that point, in a new process. The file `trace` gets the points passed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    arguments = (project.manifest(**spec), fatal, project.folder / "trace", points)
    process = context.Process(target=run_until, args=arguments)
    process.start()
    process.join()
    return process.exitcode
