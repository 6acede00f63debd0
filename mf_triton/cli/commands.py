"""The commands other than training, which take ordinary flags rather than Hydra's overrides.

Each imports what it needs when it runs, so that all of them start quickly.
"""

import csv
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mf_triton.errors import UserError

NAMES = (
    "predict",
    "recommend",
    "similar",
    "explain",
    "evaluate",
    "export",
    "groups",
    "report",
    "ui",
)
READ_OPTIONS = (
    "encoding",
    "delimiter",
    "user_column",
    "item_column",
    "rating_column",
    "time_column",
    "time_format",
    "decimal",
    "layout",
    "bad_rows",
)
BOUNDS = ("min_rating", "max_rating")
EVENT_OPTIONS = ("count_column", "event_column", "event_weights")
ID_COLUMNS = ("user", "item", "similar_item", "because")
ROWS_AT_ONCE = 2**16


def run(arguments: list[str]) -> None:
    """Parse the arguments, and run the command that they name."""
    parsed = _parser().parse_args(arguments)
    parsed.command(parsed)


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="mf-triton")
    subparsers = parser.add_subparsers(required=True)

    def add(
        command: Callable[[Namespace], None], *, model: bool = True, lists: bool = False
    ) -> ArgumentParser:
        """Add a command's parser, with the options that it shares with other commands.

        `model` adds the MODEL argument, and `lists` adds `-n`, the length of a top-N list.
        """
        sub = subparsers.add_parser(command.__name__, description=command.__doc__)
        sub.set_defaults(command=command)
        if model:
            sub.add_argument("model", metavar="MODEL", help="a model file, or a run's folder")
        if lists:
            sub.add_argument(
                "-n",
                type=int,
                default=None if command is evaluate else 10,
                help="the length of each list (default 10"
                + ("; for a ranking model, its train.top_n)" if command is evaluate else ")"),
            )
        if command in (predict, recommend, similar, explain):
            sub.add_argument(
                "--spreadsheet",
                action="store_true",
                help="put ' before each id, so that a spreadsheet keeps it as text",
            )
        for option in READ_OPTIONS if command in (predict, evaluate, recommend, explain) else ():
            sub.add_argument("--" + option.replace("_", "-"), help=f"as dataset.{option}")
        if command in (evaluate, recommend, explain):
            sub.add_argument(
                "--history", type=Path, metavar="FILE", help="users' events since training"
            )
            for option in EVENT_OPTIONS:
                sub.add_argument("--" + option.replace("_", "-"), help=f"as dataset.{option}")
            for option in BOUNDS:
                flag = "--" + option.replace("_", "-")
                sub.add_argument(flag, type=float, help=f"as dataset.{option}")
        return sub

    for sub, what in ((add(predict), "PAIRS"), (judging := add(evaluate, lists=True), "RATINGS")):
        sub.add_argument("data", metavar=what, help="a file in any format that training reads")
    judging.add_argument(
        "--relevant-from",
        type=float,
        help="the least relevant rating (default: the mean; for a ranking model, all are)",
    )
    judging.add_argument(
        "--exclude-from", type=Path, metavar="FILE", help="pairs that the lists leave out"
    )

    sub = add(recommend, lists=True)
    _add_ids(sub, "user", "--users-from", "whom to recommend to (default: all)")
    _add_filters(sub)
    own = sub.add_mutually_exclusive_group()
    for flag, excludes, what in (
        ("--include-rated", False, "allow"),
        ("--exclude-rated", True, "omit"),
    ):
        about = f"{what} the user's own items (default: allow them only if train=next saw repeats)"
        own.add_argument(
            flag, dest="exclude_rated", action="store_const", const=excludes, help=about
        )
    sub.add_argument(
        "--fold-in", metavar="RATINGS", help="for new users, given a file of their ratings"
    )
    sub.add_argument("--positive-from", type=float, help="as dataset.positive_from")

    sub = add(similar, lists=True)
    _add_ids(sub, "item", "--items-from", "what to find the like of", required=True)
    _add_filters(sub)

    sub = add(explain, lists=True)
    for side in ("user", "item"):
        sub.add_argument(f"--{side}", action="append", required=True, metavar="ID")

    sub = add(export)
    sub.add_argument("out", metavar="OUT", help="a folder for parquet or vectors, or else a file")
    sub.add_argument(
        "--format", choices=("parquet", "vectors", "libmf", "model"), default="parquet"
    )
    sub.add_argument("--precision", help="for a model: int8, fp16 or fp32 (default: as trained)")

    sub = add(groups, model=False)
    sub.add_argument("model", metavar="RUN", help="a run's folder")
    for side in ("user", "item"):
        sub.add_argument(
            f"--{side}", action="append", metavar="ID", help="find its group; repeatable"
        )

    sub = add(report, model=False)
    sub.add_argument(
        "runs",
        nargs="*",
        metavar="RUN",
        help="run or sweep folders, or MLflow run ids (default: the latest)",
    )
    sub.add_argument(
        "-o",
        "--output",
        type=Path,
        help="default: report.html in the folder, or for several in a new one",
    )

    add(ui, model=False).add_argument("--port", type=int, default=5000)
    return parser


def _add_filters(sub: ArgumentParser) -> None:
    _add_ids(sub, "candidate", "--candidates-from", "choose only among these")
    _add_ids(sub, "exclude", "--exclude-from", "never list these")


def _add_ids(
    sub: ArgumentParser, name: str, from_file: str, what: str, required: bool = False
) -> None:
    """Add two mutually exclusive options for ids: a repeatable `--NAME`, and one naming a file.

    `from_file` is the second option's flag, and `what` is the first one's help text.
    """
    either = sub.add_mutually_exclusive_group(required=required)
    either.add_argument(f"--{name}", action="append", metavar="ID", help=f"{what}; repeatable")
    pairs = "" if name in ("user", "item") else ", or of user and item pairs"
    either.add_argument(
        from_file, dest=name, type=Path, metavar="FILE", help=f"a file of ids, one a line{pairs}"
    )


def predict(args: Namespace) -> None:
    """Score (user, item) pairs."""
    from mf_triton.data.readers import read_roles
    from mf_triton.data.readers.columns import PAIR

    _print_table(
        _model(args).predict_table(read_roles(args.data, PAIR, **_read_options(args))), args
    )


def recommend(args: Namespace) -> None:
    """List the best items for users."""
    from mf_triton.tasks import task_of

    model = _model(args)
    if args.fold_in:
        read = task_of(model._model).read_later
        model = model.fold_in(read(model._model, args.fold_in, **_read_options(args)))
    choice = {
        "history": _history(model, args, has_other_file=bool(args.fold_in)),
        "exclude_rated": args.exclude_rated,
        "candidates": args.candidate,
        "exclude": args.exclude,
    }
    _print_table(model.recommend(args.user, args.n, **choice), args)


def similar(args: Namespace) -> None:
    """List the items most like others."""
    filters = {"candidates": args.candidate, "exclude": args.exclude}
    _print_table(_model(args).similar_items(args.item, args.n, **filters), args)


def explain(args: Namespace) -> None:
    """Name the user's events that add most to an item's score."""
    model = _model(args)
    history = _history(model, args, has_other_file=False)
    _print_table(model.explain(args.user, args.item, args.n, history=history), args)


def evaluate(args: Namespace) -> None:
    """Judge a model on ratings, beside the mean and popularity baselines."""
    from mf_triton.tasks import task_of

    model, least = _model(args), args.relevant_from
    read = task_of(model._model).read_judged
    ratings = read(model._model, args.data, relevant_from=least, **_read_options(args))
    earlier = {"exclude": args.exclude_from, "history": _history(model, args, has_other_file=True)}
    metrics = model.evaluate(ratings, n=args.n, relevant_from=least, **earlier)
    _print_rows([("metric", "value"), *metrics.items()])


def export(args: Namespace) -> None:
    """Write a model as Parquet tables, as a LIBMF model, or in another precision."""
    for path in _model(args).export(args.out, args.format, precision=args.precision):
        print(f"Wrote {path}", file=sys.stderr)


def groups(args: Namespace) -> None:
    """List a run's groups, or those of some ids."""
    from mf_triton.data.ids import as_ids, find
    from mf_triton.reports.groups import group_of, read_groups

    header, *table = read_groups(Path(args.model))
    asked = {side: ids for side in ("user", "item") if (ids := getattr(args, side))}
    if not asked:
        return _print_rows([header, *table])
    model, rows = _model(args)._model, [["id", "ratings", *header]]
    if model.recency and "item" in asked:
        raise UserError(
            "Under train=next an item's group also goes by its pairs with context rows, which the "
            "model does not keep. Leave out --item to list all the groups."
        )
    for side, ids in asked.items():
        for id, at in zip(ids, find(as_ids(ids, side), model.side(side).ids), strict=True):
            if at < 0:
                raise UserError(f"The {side} {id!r} is unknown to the model.")
            count = model.counts(side)[at]
            rows.append([id, count, *group_of(table, side, count)])
    _print_rows(rows)


def report(args: Namespace) -> None:
    """Compare runs on one self-contained HTML page."""
    from mf_triton.reports.page import write_report

    print(write_report(args.runs, args.output))


def ui(args: Namespace) -> None:
    """Open the tracked runs in the MLflow UI, on this machine only."""
    from mf_triton.tracking.ui import serve_ui

    serve_ui(args.port)


def _model(args: Namespace) -> Any:
    """Load the `MatrixFactorization` that the MODEL argument names."""
    from mf_triton import MatrixFactorization

    return MatrixFactorization.load(args.model)


def _history(model: Any, args: Namespace, *, has_other_file: bool) -> Any:
    """Read the file of `--history`, if any. Refuse options for reading if there is no file."""
    from mf_triton.model.history import read_history

    if args.history:
        return read_history(model._model, args.history, **_read_options(args))
    if (unused := _read_options(args)) and not has_other_file:
        flag = "--" + next(iter(unused)).replace("_", "-")
        raise UserError(f"{flag} is for the file of --fold-in or --history.")
    return None


def _read_options(args: Namespace) -> dict[str, Any]:
    """Return the options for reading a data file that were given on the command line."""
    given = {
        name: getattr(args, name, None)
        for name in (*READ_OPTIONS, *BOUNDS, *EVENT_OPTIONS, "positive_from")
    }
    return {name: value for name, value in given.items() if value is not None}


def _print_table(table: Any, args: Namespace) -> None:
    """Print an Arrow table to standard output as CSV, a batch of rows at a time."""
    _print_rows([table.column_names])
    for batch in table.to_batches(ROWS_AT_ONCE):
        columns = [column.cast("large_string").to_pylist() for column in batch.columns]
        for at, name in enumerate(table.column_names):
            if args.spreadsheet and name in ID_COLUMNS:
                columns[at] = ["'" + text for text in columns[at]]
        _print_rows(zip(*columns, strict=True))


def _print_rows(rows: Iterable[Iterable[Any]]) -> None:
    """Print rows to standard output as CSV, with Unix line ends."""
    # The writer quotes a field with CR or LF only if that character is in its line terminator.
    # So give it CRLF as the terminator, and replace that with LF in each line that it writes.
    lines = SimpleNamespace(write=lambda line: sys.stdout.write(line[:-2] + "\n"))
    csv.writer(lines, lineterminator="\r\n").writerows(rows)
