"""The entry point of `mf-triton` and `python -m mf_triton`."""

import gc
import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from mf_triton.cli import parser
from mf_triton.errors import DataWarning, Interrupted, UserError, suggestion
from mf_triton.settings import METHODS, MODES, PRECISIONS, RECIPES, VARIANTS

HELP = f"""\
Matrix factorization for ratings and clicks, trained by SGD in mixed precision.

Train:
  mf-triton                                       built-in synthetic data
  mf-triton dataset=file dataset.path=my.csv      predict your own ratings
  mf-triton train=ranking dataset=file ...        a top 10, from clicks, purchases or ratings
  mf-triton train=next dataset=file ...           what each user picks next, from a log
  mf-triton -m method=fp32,mascot seed=0,1,2      a sweep
  mf-triton resume=FOLDER                         continue a stopped run or sweep
  mf-triton --cfg job                             print every setting

  method       {", ".join(METHODS)};
               {", ".join(VARIANTS)}
  precision    {", ".join(PRECISIONS)}
  dataset      synthetic, file, ml100k, ml1m, ml10m, ml25m, netflix, yahoo,
               synthetic_ml10m, synthetic_netflix, synthetic_yahoo
  train        {", ".join(RECIPES)}; train.factors, train.epochs, train.lr, train.reg
  distributed  {", ".join(MODES)}; distributed.workers
  experiment   methods, ablation, lookup, sensitivity, tune
  backend      auto, triton, cpu

Use a model, or look at runs (each has its own --help):
  mf-triton predict MODEL PAIRS                   mf-triton export MODEL OUT --format libmf
  mf-triton recommend MODEL [--user ID]           mf-triton report [RUN_FOLDER ...]
  mf-triton similar MODEL --item ID               mf-triton ui
  mf-triton evaluate MODEL RATINGS                mf-triton groups RUN_FOLDER [--item ID]
  mf-triton explain MODEL --user ID --item ID     mf-triton update MODEL EVENTS -o FOLDER"""


def program() -> NoReturn:
    """Set up the process, run the command line, and exit with its status."""
    # PyTorch and MLflow make a million objects on import, and the collector would spend a quarter
    # of a short run looking through them.
    gc.set_threshold(200_000)
    # Arrow would otherwise reserve a gigabyte, all of which counts against `ulimit -d`.
    os.environ.setdefault("MIMALLOC_ARENA_RESERVE", "64MiB")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    status = main(sys.argv[1:])
    gc.freeze()  # The collector need not look through them on the way out either.
    sys.exit(status)


def main(arguments: list[str]) -> int:
    """Run a command line and return its exit status. Expected errors print without a traceback."""
    warnings.formatwarning = _format_warning
    try:
        with _flushed():
            _dispatch(arguments)
    except BrokenPipeError:  # The reader, such as `head`, has all it wants.
        pass
    except Interrupted as stop:
        print(stop.args[0], file=sys.stderr)
        return stop.args[1]
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except MemoryError as error:
        print(f"Error: Out of memory. {error} Use less data or a larger machine.", file=sys.stderr)
        return 1
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0


@contextmanager
def _flushed() -> Iterator[None]:
    """Flush the output after a block. What cannot be written is not tried again at exit."""
    try:
        yield
    finally:
        try:
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def _dispatch(arguments: list[str]) -> None:
    """Run the named command or print the help; otherwise, train with the arguments as settings."""
    first = arguments[0] if arguments else "="
    if first in parser.COMMANDS:
        parser.run(arguments)
    elif {"-h", "--help"} & set(arguments) or first == "help":
        print(HELP)
    elif "=" not in first and first[:1] not in "-~":
        hint = suggestion(first, parser.COMMANDS)
        raise UserError(
            f"There is no command {first}.{hint} Settings are written KEY=VALUE; see --help."
        )
    else:
        from mf_triton.experiment.app import train

        train(arguments)


_usual_format = warnings.formatwarning


def _format_warning(message: Any, category: type[Warning], *where: Any, **more: Any) -> str:
    """Format a `DataWarning` as a plain message, and any other warning as Python does."""
    if issubclass(category, DataWarning):
        return f"Warning: {message}\n"
    return _usual_format(message, category, *where, **more)
