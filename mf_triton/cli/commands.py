"""The commands other than training. `parser` has their flags.

Each imports what it needs when it runs, so that all of them start quickly.
"""

import csv
import sys
from argparse import Namespace
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mf_triton.errors import UserError
from mf_triton.settings import TrackingSettings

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


def predict(args: Namespace) -> None:
    """Score (user, item) pairs."""
    from mf_triton.data.inputs import as_pairs

    model = _model(args)
    pairs = as_pairs(args.data, definition=model._model.definition, **_read_options(args))
    _print_table(model.predict_table(*pairs), args)


def recommend(args: Namespace) -> None:
    """List the best items for users."""
    from mf_triton.data.inputs import as_later

    model = _model(args)
    if args.fold_in:
        model = model.fold_in(as_later(args.fold_in, **model._model.reading, **_read_options(args)))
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
    """Name the user's events that add most to an item's score, or give its terms."""
    model = _model(args)
    history = _history(model, args, has_other_file=False)
    _print_table(model.explain(args.user, args.item, args.n, history=history, by=args.by), args)


def update(args: Namespace) -> None:
    """Judge a model on new events, train it on them, forget ids, and track the result."""
    from mf_triton.experiment.update import Update, run_update

    tracking = TrackingSettings(
        not args.untracked, args.tracking_uri, args.experiment, args.run_name
    )
    folder = args.output or Path(datetime.now().strftime("outputs/%Y-%m-%d/%H-%M-%S-%f-update"))
    asked = Update(
        Path(args.model),
        args.events,
        folder.expanduser(),
        forget={"user": args.forget_users, "item": args.forget_items},
        features={"user": args.user_features, "item": args.item_features},
        reading=_read_options(args),
        epochs=args.epochs,
        threads=args.threads,
        tracking=tracking,
    )
    for label, text in run_update(asked).items():
        print(f"{label:<9} {text}", file=sys.stderr)


def evaluate(args: Namespace) -> None:
    """Judge a model on ratings, beside the mean and popularity baselines."""
    from mf_triton.data.inputs import as_judged

    model, least = _model(args), args.relevant_from
    ratings = as_judged(
        args.data, relevant_from=least, **model._model.reading, **_read_options(args)
    )
    earlier = {"exclude": args.exclude_from, "history": _history(model, args, has_other_file=True)}
    metrics = model.evaluate(ratings, n=args.n, relevant_from=least, **earlier)
    _print_rows([("metric", "value"), *metrics.items()])


def export(args: Namespace) -> None:
    """Write a model as Parquet tables, as a LIBMF model, or in another precision."""
    for path in _model(args).export(args.out, args.format, precision=args.precision):
        print(f"Wrote {path}", file=sys.stderr)


def groups(args: Namespace) -> None:
    """List a run's groups, or those of some ids."""
    from mf_triton.model.ids import as_ids, find
    from mf_triton.reports.groups import group_of, read_groups

    header, *table = read_groups(Path(args.model))
    asked = {side: ids for side in ("user", "item") if (ids := getattr(args, side))}
    if not asked:
        return _print_rows([header, *table])
    model, rows = _model(args)._model, [["id", "ratings", *header]]
    for side, ids in asked.items():
        for id, at in zip(ids, find(as_ids(ids, side), model.side(side).ids), strict=True):
            if at < 0:
                raise UserError(f"The {side} {id!r} is unknown to the model.")
            count = model.grouping_counts(side)[at]
            rows.append([id, count, *group_of(table, side, count)])
    _print_rows(rows)


def report(args: Namespace) -> None:
    """Compare runs on one self-contained HTML page."""
    from mf_triton.reports.page import write_report

    print(write_report(args.runs, args.output, args.against))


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
    from mf_triton.data.filters import read_history

    if args.history:
        model._model.check_history()
        return read_history(args.history, model._model.definition, **_read_options(args))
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
