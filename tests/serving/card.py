"""Reads the model card's command as a user's shell would."""

import subprocess
import textwrap

from lorakeet_trainer.results.serving_command import ADAPTER


def section(ran):
    return (ran.adapter / "README.md").read_text().split("\n## Serve\n\n")[1].partition("\n## ")[0]


def words(ran):
    """Returns the arguments that `vllm serve` gets from the card's command, with the adapter's path filled in."""
    command = textwrap.dedent(section(ran).partition("\n\n")[2])
    script = f"""vllm() {{ printf '%s\\0' "$@"; }}\n{command}"""
    printed = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout
    verb, *rest = printed.replace(ADAPTER, str(ran.adapter)).split("\0")[:-1]
    assert verb == "serve"
    return rest
