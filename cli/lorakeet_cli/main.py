"""This module parses the command line. Everything heavy is imported after that, so that --help answers at once."""

import argparse
from pathlib import Path


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from lorakeet.version import __version__  # Importing it builds the API's models.

        print(f"lorakeet {__version__}")
        parser.exit()


def _count(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError("must be a whole number above 0")
    return int(text)


def _temperature(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError("must be a number such as 0.7")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lorakeet",
        description="Train a LoRA adapter from a FineTuneJob manifest.",
        epilog="Exit status: 0 done, 2 a wrong manifest or input, 3 a failed gate, 75 interrupted and saved, "
        "1 anything else.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, json: str | None = None) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("file", type=Path, metavar="FILE", help="the manifest; paths in it are relative to it")
        sub.add_argument(
            "--set",
            action="append",
            default=[],
            metavar="PATH=VALUE",
            help="override a field of the spec, as in lora.rank=8; VALUE is YAML, null unsets, and a path in it is "
            "relative to the current folder (repeatable)",
        )
        if json:
            sub.add_argument("--json", action="store_true", help=f"print {json}")
        return sub

    summary = "write a manifest for a model and a data set"
    init = commands.add_parser("init", help=summary, description=summary)
    init.add_argument("model", metavar="MODEL", help="a name on the Hugging Face Hub, a folder or a URI")
    init.add_argument("data", metavar="DATA", help="a file, a folder or a URI")
    init.add_argument("-f", "--file", type=Path, default=Path("job.yaml"), help="where to write (default: job.yaml)")
    init.add_argument("--name", help="the job's name (default: from the data's)")
    init.add_argument("--output", metavar="URI", help="where runs go (default: output/NAME beside the manifest)")
    for part in ("prompt", "completion"):
        init.add_argument(f"--{part}", metavar="COLUMN", help=f"the column with the {part} (default: a guess)")
    init.add_argument("--download-images", action="store_true", help="let the rows name images by URL (images.fetch)")
    summary = "write a manifest from an Axolotl or LLaMA-Factory configuration"
    importing = commands.add_parser("import", help=summary, description=summary)
    importing.add_argument("config", type=Path, metavar="CONFIG", help="the other trainer's YAML file")
    importing.add_argument(
        "-f", "--file", type=Path, default=Path("job.yaml"), help="where to write (default: job.yaml)"
    )
    importing.add_argument("--name", help="the job's name (default: from the file's)")
    importing.add_argument(
        "--gpus", type=_count, default=1, metavar="N", help="that it ran on, which multiply its batch (default: 1)"
    )
    run = command("run", "run all stages on this machine, resuming or reusing earlier work", "the final status")
    run.add_argument("--processes", type=_count, metavar="N", help="training processes (default: one for each GPU)")
    command("check", "check the model, the data and the output, writing nothing", "the status after the check")
    preview = command("preview", "show the first examples with their targets", "input_ids and labels, a line each")
    preview.add_argument("-n", type=_count, default=3, help="how many (default: 3)")
    command("runs", "list the job's runs, with what differs between them and how they did", "a list of the runs")
    chat = command("chat", "try the job's published run")
    asked = chat.add_mutually_exclusive_group()
    asked.add_argument("-p", "--prompt", metavar="TEXT", help="answer this and end (default: read standard input)")
    asked.add_argument("--row", metavar="JSON", help="read this object as a row of the data, answer it and end")
    chat.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="show this with the first prompt; may be repeated"
    )
    chat.add_argument("--base", action="store_true", help="show the base model's answer too")
    chat.add_argument("--system", metavar="TEXT", help="a system prompt")
    chat.add_argument("--run", metavar="ID", help="another run in the job's output")
    # These abbreviations worked before --set and --row made them ambiguous.
    chat.add_argument("--s", dest="system", help=argparse.SUPPRESS)
    chat.add_argument("--r", dest="run", help=argparse.SUPPRESS)
    chat.add_argument("--max-tokens", type=_count, default=256, metavar="N", help="of an answer (default: 256)")
    chat.add_argument("--temperature", type=_temperature, default=0, metavar="T", help="(default: 0, no sampling)")
    summary = "follow a job in the cluster, and exit with its outcome"
    watch = commands.add_parser("watch", help=summary, description=summary)
    watch.add_argument("name", metavar="NAME", help="the FineTuneJob")
    watch.add_argument("-n", "--namespace", help="as for kubectl")
    watch.add_argument("--context", help="as for kubectl")
    watch.add_argument("--json", action="store_true", help="print the final status")
    parser.set_defaults(json=False)
    return parser


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, stray = parser.parse_known_args(argv)
    if stray:
        from lorakeet.uris import without_query
        from lorakeet_trainer.process.redaction import printable

        hint = "; write each --set as one word, PATH=VALUE, in quotes" if getattr(arguments, "set", None) else ""
        parser.error(f"unrecognized arguments: {printable(' '.join(map(without_query, stray)))}{hint}")
    return arguments


def main(argv: list[str] | None = None) -> int:
    """Runs the command that the arguments name, and returns its exit status."""
    arguments = _arguments(argv)
    if arguments.command == "watch":
        from lorakeet_cli.watch import watch

        return watch(arguments)
    if arguments.command == "import":
        from lorakeet_cli.importing import import_config

        return import_config(arguments)
    from lorakeet_trainer.process.signals import hold_stops

    hold_stops()
    from lorakeet_cli.stages import execute

    return execute(arguments)
