"""A stop ends a process whenever it comes, and whatever the code that it lands in does with it."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from lorakeet import load_manifest
from lorakeet.reports import TASK_VARIABLE, Task
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.process.signals import Interrupted, interruptible

# This runs a module, and sends it the signal from inside an import, which then swallows any exception.
STOPPED_IN_AN_IMPORT = """
import contextlib, runpy, signal, sys
number, imported, module = sys.argv[1:4]
del sys.argv[1:4]
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # This is how the kernel treats a container's first process.
class Finder:
    def find_spec(self, name, *_):
        if name == imported:
            with contextlib.suppress(BaseException):
                signal.raise_signal(int(number))
sys.meta_path.insert(0, Finder())
runpy.run_module(module, run_name="__main__")
"""


def stopped_in(imported, *command, number=signal.SIGTERM, **variables):
    arguments = [sys.executable, "-c", STOPPED_IN_AN_IMPORT, str(int(number)), imported, *map(str, command)]
    return subprocess.run(arguments, capture_output=True, text=True, env=os.environ | variables)


@pytest.mark.parametrize(("imported", "number"), [("pydantic", signal.SIGTERM), ("torch._C", signal.SIGINT)])
def test_the_command_stops_during_its_imports(project, imported, number):
    ended = stopped_in(imported, "lorakeet_cli", "run", project.manifest(), "--json", number=number)
    assert (ended.returncode, ended.stderr) == (75, "interrupted\n")
    assert json.loads(ended.stdout)["phase"] == "Suspended" and not (project.folder / "out").exists()


def test_a_pod_stops_during_its_imports(project):
    task = Task(job=load_manifest(project.manifest())).model_dump_json(by_alias=True, exclude_unset=True)
    ended = stopped_in("pydantic", "lorakeet_trainer.pod", "check", **{TASK_VARIABLE: task})
    assert (ended.returncode, ended.stderr) == (75, "")


def test_a_pod_stops_a_worker_that_is_still_starting(project):
    task = Task(job=load_manifest(project.manifest())).model_dump_json(by_alias=True, exclude_unset=True)
    # The worker tells the pod's first process to stop as soon as its own interpreter is up, and then waits.
    project.write(
        "site/sitecustomize.py",
        "import os, signal, sys\nif 'lorakeet_trainer.process.worker' in sys.orig_argv:\n"
        "    os.kill(os.getppid(), signal.SIGTERM)\n    os.read(0, 1)\n    os._exit(1)\n",
    )
    code = "import sys, pathlib; from lorakeet_trainer import pod; real = pod.run; "
    code += "pod.run = lambda stage, task, *_: real(stage, task, pathlib.Path(), pathlib.Path('ended')); pod.main()"
    path = os.pathsep.join([str(project.folder / "site"), *sys.path])
    variables = os.environ | {TASK_VARIABLE: task, "PYTHONPATH": path, "TMPDIR": str(project.folder)}
    assert subprocess.run([sys.executable, "-c", code, "check"], cwd=project.folder, env=variables).returncode == 75


def test_a_stop_that_is_swallowed_comes_again_but_leaves_the_cleaning_up_alone():
    done = []
    with pytest.raises(Interrupted), interruptible():
        try:
            with suppress(BaseException):
                signal.raise_signal(signal.SIGTERM)
            time.sleep(60)
            done.append("work")
        finally:
            signal.raise_signal(signal.SIGUSR2)
            done.append("cleaning up")
    assert done == ["cleaning up"]


def test_a_stop_that_a_library_wraps_is_still_a_stop():
    with pytest.raises(Interrupted), interruptible():
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException as error:
            raise ImportError from error


def test_a_stop_after_the_last_step_keeps_the_adapter_and_starts_no_export(project, monkeypatch):
    def stop_at_the_end(_, text):
        if text == "storing the adapter":
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Reporter, "activity", stop_at_the_end)
    spec = {"training": {"maxSteps": 2}, "output": {"merge": True}}
    stopped = project.run(code=75, **spec)
    assert stopped.adapter.is_dir() and not (stopped.adapter.parent / "merged").exists()
    assert project.run(**spec).merged == stopped.adapter.parent / "merged"
