"""Parses the command line. Everything heavy is imported after that, so that --help answers at once."""

import argparse
from pathlib import Path

from lorakeet.version import __version__


def _count(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError("must be a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lorakeet",
        description="Train a LoRA adapter from a FineTuneJob manifest.",
        epilog="Exit status: 0 done, 2 a wrong manifest or input, 75 interrupted and saved, 1 anything else.",
    )
    parser.add_argument("--version", action="version", version=f"lorakeet {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, json: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("file", type=Path, metavar="FILE", help="the manifest; paths in it are relative to it")
        sub.add_argument("--json", action="store_true", help=f"print {json}")
        return sub

    run = command("run", "run all stages on this machine, resuming or reusing earlier work", "the final status")
    run.add_argument("--processes", type=_count, metavar="N", help="training processes (default: one for each GPU)")
    command("check", "check the model, the data and the output, writing nothing", "the status after the check")
    preview = command("preview", "show the first examples with their targets", "input_ids and labels, a line each")
    preview.add_argument("-n", type=_count, default=3, help="how many (default: 3)")
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    from lorakeet_cli.stages import execute

    return execute(arguments)
