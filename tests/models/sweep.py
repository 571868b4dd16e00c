"""Examines every architecture that transformers has, and writes the table of docs/models.md. See `make test-models`."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import tests.conftest  # noqa: F401  (It sets the environment that all tests run in.)

PAGE = Path(__file__).parents[2] / "docs/models.md"
START = "<!-- `make test-models` writes the rest of this page. -->\n"
LEAST_SHARE = 0.97
_AT_A_TIME = 40  # A process holds on to each architecture's code, so a new one starts after this many.


def verdict_of(kind):
    from tests.models.examine import Verdict, examine

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            return examine(kind, Path(folder), try_packing=True)
        except Exception:
            return Verdict(kind, fault=traceback.format_exc())


def table(verdicts):
    import transformers

    trainable = [one for one in verdicts if not one.plain]
    passed = [one for one in trainable if not one.refusal]
    lines = [
        f"With transformers {transformers.__version__}, **{len(passed)} of the {len(trainable)}** architectures that "
        "plain transformers can train as a causal model of text pass.",
        "",
        "| `model_type` | Batches | `lora.experts` |",
        "|---|---|---|",
        *(f"| `{one.kind}` | {'no padding' if one.packed else 'padded'} | {one.experts} |" for one in passed),
        "",
        "## Refused by the check",
        "",
        "| `model_type` | In plain transformers | Reason |",
        "|---|---|---|",
        *(f"| `{one.kind}` | {one.plain or 'trains'} | {one.refusal} |" for one in verdicts if one.refusal),
    ]
    return "\n".join(lines) + "\n", len(passed) / len(trainable)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="examine only these values of model_type, and leave the page alone")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    from tests.models.tiny import architectures

    verdicts = []
    context = multiprocessing.get_context("spawn")
    with context.Pool(arguments.processes, maxtasksperchild=_AT_A_TIME) as pool:
        for one in pool.imap(verdict_of, arguments.kinds or architectures()):
            verdicts.append(one)
            outcome = f"FAILED\n{one.fault}" if one.fault else f"refused: {one.refusal}" if one.refusal else "passed"
            print(f"{one.kind}: {outcome}", flush=True)
    if failed := [one.kind for one in verdicts if one.fault]:
        sys.exit(f"{len(failed)} failed: {' '.join(failed)}")
    if not arguments.kinds:
        text, share = table(verdicts)
        PAGE.write_text(f"{PAGE.read_text().partition(START)[0]}{START}\n{text}")
        if share < LEAST_SHARE:
            sys.exit(f"only {share:.1%} of the architectures that can be trained pass")


if __name__ == "__main__":
    main()
