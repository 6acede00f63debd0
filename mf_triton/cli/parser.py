"""The flags of the commands other than training, which takes Hydra's overrides."""

import os
import re
from argparse import Action, ArgumentError, ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mf_triton.cli import commands
from mf_triton.cli.commands import BOUNDS, EVENT_OPTIONS, READ_OPTIONS
from mf_triton.settings import TrackingSettings


class _Once(Action):
    """Stores a value, and refuses a second one, which would silently replace the first."""

    is_given = False

    def __call__(self, _: ArgumentParser, found: Namespace, value: Any, flag: Any = None) -> None:
        if flag and self.is_given:
            raise ArgumentError(self, "may be given only once")
        self.is_given = True
        setattr(found, self.dest, value)


def run(arguments: list[str]) -> None:
    """Parse the arguments, of which the first is one of `COMMANDS`, and run that command."""
    name, command = arguments[0], getattr(commands, arguments[0])
    parser = ArgumentParser(prog=f"mf-triton {name}", description=command.__doc__)
    parser.register("action", None, _Once)
    COMMANDS[name](parser)
    if any(not x or re.fullmatch(r"--[\w-]+=", x) for x in arguments):
        parser.error(
            "an argument is empty, as an unset variable gives. Fill it in, or leave it out"
        )
    command(parser.parse_intermixed_args(arguments[1:]))


def _predict(parser: ArgumentParser) -> None:
    _add_model(parser, prints_ids=True)
    parser.add_argument("data", metavar="PAIRS", help="a file in any format that training reads")
    _add_reading(parser, READ_OPTIONS)


def _recommend(parser: ArgumentParser) -> None:
    _add_model(parser, prints_ids=True)
    _add_ids(parser, "user", "--users-from", "whom to recommend to (default: all)")
    _add_lists(parser)
    own = parser.add_mutually_exclusive_group()
    for flag, what in (("--include-rated", "allow"), ("--exclude-rated", "omit")):
        about = f"{what} the user's own items (default: allow them only if train=next saw repeats)"
        own.add_argument(
            flag, dest="exclude_rated", action="store_const", const=what == "omit", help=about
        )
    about = "for new users, given a file of their ratings"
    parser.add_argument("--fold-in", metavar="RATINGS", help=about)
    _add_history(parser)
    _add_reading(parser, ["positive_from"])


def _similar(parser: ArgumentParser) -> None:
    _add_model(parser, prints_ids=True)
    _add_ids(parser, "item", "--items-from", "what to find the like of", required=True)
    _add_lists(parser)


def _explain(parser: ArgumentParser) -> None:
    _add_model(parser, prints_ids=True)
    for side in ("user", "item"):
        parser.add_argument(f"--{side}", action="append", required=True, metavar="ID")
    parser.add_argument("--by", choices=("event", "term"), default="event")
    parser.add_argument("-n", type=int, help="the most events to name (default 10)")
    _add_history(parser)


def _evaluate(parser: ArgumentParser) -> None:
    _add_model(parser)
    parser.add_argument("data", metavar="RATINGS", help="a file in any format that training reads")
    about = "the length of each list (default 10; for a ranking model, its train.top_n)"
    parser.add_argument("-n", type=int, help=about)
    about = "the least relevant rating (default: the mean; for a ranking model, all are)"
    parser.add_argument("--relevant-from", type=float, help=about)
    about = "pairs that the lists leave out"
    parser.add_argument("--exclude-from", type=Path, metavar="FILE", help=about)
    _add_history(parser)


def _update(parser: ArgumentParser) -> None:
    _add_model(parser)
    parser.add_argument(
        "events", nargs="?", metavar="EVENTS", help="a file of new events or ratings"
    )
    about = "for the new model (default: a new one under outputs)"
    parser.add_argument("-o", "--output", type=Path, metavar="FOLDER", help=about)
    for side in ("user", "item"):
        about = f"{side}s to remove, one a line"
        parser.add_argument(f"--forget-{side}s", type=Path, metavar="FILE", help=about)
        parser.add_argument(f"--{side}-features", metavar="FILE", help=f"of new {side}s")
    parser.add_argument("--epochs", type=int, help="default: as partial_fit chooses")
    parser.add_argument("--threads", type=int, help="default: all cores")
    experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME", TrackingSettings.experiment)
    parser.add_argument("--experiment", default=experiment, help="as tracking.experiment")
    parser.add_argument("--run-name", help="as tracking.run_name")
    parser.add_argument("--tracking-uri", help="as tracking.uri")
    parser.add_argument("--untracked", action="store_true", help="log nothing to MLflow")
    _add_reading(parser, (*READ_OPTIONS, *EVENT_OPTIONS, *BOUNDS, "positive_from"))


def _export(parser: ArgumentParser) -> None:
    _add_model(parser)
    parser.add_argument(
        "out", metavar="OUT", help="a folder for parquet or vectors, or else a file"
    )
    formats = "parquet", "vectors", "libmf", "model"
    parser.add_argument("--format", choices=formats, default="parquet")
    parser.add_argument("--precision", help="for a model: int8, fp16 or fp32 (default: as trained)")


def _groups(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="RUN", help="a run's folder")
    for side in ("user", "item"):
        about = "find its group; repeatable"
        parser.add_argument(f"--{side}", action="append", metavar="ID", help=about)


def _report(parser: ArgumentParser) -> None:
    about = "run or sweep folders, or MLflow run ids (default: the latest)"
    parser.add_argument("runs", nargs="*", metavar="RUN", help=about)
    about = "default: report.html in the folder, or for several in a new one"
    parser.add_argument("-o", "--output", type=Path, help=about)
    about = "the run to take differences from (default: method=fp32, or the best); repeatable"
    parser.add_argument("--against", action="append", default=[], metavar="KEY=VALUE", help=about)


def _ui(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=5000)


COMMANDS = {
    "predict": _predict,
    "recommend": _recommend,
    "similar": _similar,
    "explain": _explain,
    "evaluate": _evaluate,
    "update": _update,
    "export": _export,
    "groups": _groups,
    "report": _report,
    "ui": _ui,
}


def _add_model(parser: ArgumentParser, *, prints_ids: bool = False) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file, or a run's folder")
    if prints_ids:
        about = "put ' before each id, so that a spreadsheet keeps it as text"
        parser.add_argument("--spreadsheet", action="store_true", help=about)


def _add_reading(parser: ArgumentParser, options: Iterable[str]) -> None:
    for option in options:
        kind = float if option in (*BOUNDS, "positive_from") else str
        parser.add_argument("--" + option.replace("_", "-"), type=kind, help=f"as dataset.{option}")


def _add_history(parser: ArgumentParser) -> None:
    parser.add_argument("--history", type=Path, metavar="FILE", help="users' events since training")
    _add_reading(parser, (*READ_OPTIONS, *EVENT_OPTIONS, *BOUNDS))


def _add_lists(parser: ArgumentParser) -> None:
    parser.add_argument("-n", type=int, default=10, help="the length of each list (default 10)")
    _add_ids(parser, "candidate", "--candidates-from", "choose only among these")
    _add_ids(parser, "exclude", "--exclude-from", "never list these")


def _add_ids(
    parser: ArgumentParser, name: str, from_file: str, what: str, required: bool = False
) -> None:
    """Add two mutually exclusive options for ids: a repeatable `--NAME`, and one naming a file.

    `from_file` is the second option's flag, and `what` is the first one's help text.
    """
    either = parser.add_mutually_exclusive_group(required=required)
    either.add_argument(f"--{name}", action="append", metavar="ID", help=f"{what}; repeatable")
    pairs = "" if name in ("user", "item") else ", or of user and item pairs"
    either.add_argument(
        from_file, dest=name, type=Path, metavar="FILE", help=f"a file of ids, one a line{pairs}"
    )
