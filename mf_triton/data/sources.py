"""Text from plain, gzipped and zipped files, in large blocks of whole lines."""

import codecs
import gzip
import io
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any, TextIO

import numpy as np

from mf_triton.errors import UserError, suggestion

BLOCK = 2**22  # characters
LONGEST_LINE = 2**20
# An archive may always unpack to ALWAYS_UNPACKED bytes. Beyond that, it may unpack to at most
# MOST_EXPANSION times the compressed bytes that have been read.
ALWAYS_UNPACKED, MOST_EXPANSION = 2**24, 200


def existing(path: str | Path) -> Path:
    """Return the path with `~` expanded, or raise `UserError` unless it is a file or a folder."""
    if path == "":  # It would stand for the working folder.
        raise UserError("The name of a file to read is empty.")
    path = Path(path).expanduser()
    if not path.exists():
        neighbours = map(str, path.parent.iterdir()) if path.parent.is_dir() else []
        raise UserError(f"The file {path} does not exist.{suggestion(str(path), neighbours)}")
    if not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is a pipe or a device, which cannot be reread. Save it to a file.")
    return path


@dataclass(frozen=True)
class Source:
    """A file or a folder to read, which may be compressed."""

    path: Path
    member: str | None = None  # the file to read inside a zip file

    def __str__(self) -> str:
        return f"{self.path} ({self.member})" if self.member else str(self.path)

    def line(self, numbers: Any, row: int) -> str:
        """Return "FILE, line N" for a message about a row. `numbers` has each row's line number."""
        return f"{self}, line {numbers[row]}"

    def is_parquet(self) -> bool:
        return self.path.is_dir() or self._magic() == b"PAR1" or self.path.suffix == ".parquet"

    @contextmanager
    def open(self, encoding: str) -> Iterator[TextIO]:
        """Open the file as text, decompressing it if need be.

        A byte order mark is dropped, and every kind of line end is read as a newline.
        """
        try:
            codec = codecs.lookup(encoding).name
        except LookupError:
            raise UserError(f"dataset.encoding={encoding} is not a known encoding.") from None
        try:
            with ExitStack() as stack:
                yield io.TextIOWrapper(
                    self._bytes(stack), "utf-8-sig" if codec == "utf-8" else codec
                )
        except UnicodeError as error:
            raise UserError(
                f"{self} is not {encoding} text ({error}). Set dataset.encoding to its encoding, "
                "such as cp1252, latin-1 or utf-16."
            ) from error

    def _magic(self) -> bytes:
        """Return the file's first four bytes, which identify its format."""
        try:
            with self.path.open("rb") as file:
                return file.read(4)
        except OSError as error:
            raise UserError(f"Cannot read {self}: {error.strerror}.") from error

    def _bytes(self, stack: ExitStack) -> Any:
        """Open a stream of the file's decompressed bytes. `stack` closes the file."""
        magic = self._magic()
        file: IO[bytes] = stack.enter_context(self.path.open("rb"))
        if magic.startswith(b"\x1f\x8b"):
            return io.BufferedReader(_Unpacking(gzip.GzipFile(fileobj=file), file, self))
        if magic == b"PK\x03\x04":
            with _archive_errors(self):
                archive = zipfile.ZipFile(file)
            name = self._member_of(archive.namelist())
            with _archive_errors(self):
                return io.BufferedReader(_Unpacking(archive.open(name), file, self))
        return file

    def _member_of(self, names: list[str]) -> str:
        """Choose the file to read in a zip: `member`, the only file, or the one named "ratings"."""
        if "[Content_Types].xml" in names or "mimetype" in names:
            raise UserError(f"{self} is a spreadsheet. Save it as CSV.")
        files = [
            name for name in names if not name.endswith("/") and not Path(name).name.startswith(".")
        ]
        if self.member:
            chosen = [name for name in files if name.endswith(self.member)]
        else:
            chosen = [
                name for name in files if len(files) == 1 or Path(name).stem.lower() == "ratings"
            ]
        if len(chosen) != 1:
            raise UserError(
                f"Cannot tell which file in {self.path} has the ratings; it holds "
                f"{', '.join(files[:10]) or 'none'}. Unpack it and name the file."
            )
        return chosen[0]


@contextmanager
def _archive_errors(source: Source) -> Iterator[None]:
    """Turn any error from decompression, except a lack of memory, into a `UserError`."""
    try:
        yield
    except MemoryError:
        raise
    except RuntimeError as error:  # a password, or a compression that Python lacks
        raise UserError(f"Cannot open {source}: {error}. Unpack it first.") from error
    except Exception as error:  # Each decompressor has errors of its own.
        raise UserError(f"{source} is a damaged or truncated archive: {error}.") from error


class _Unpacking(io.RawIOBase):
    """A stream of decompressed bytes that raises `UserError` if they far outgrow the archive."""

    def __init__(self, unpacked: Any, packed: IO[bytes], source: Source) -> None:
        self._unpacked, self._packed, self._source = unpacked, packed, source
        self._start = packed.tell()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _archive_errors(self._source):
            size, used = self._unpacked.readinto(buffer), self._packed.tell() - self._start
        if self._unpacked.tell() > max(ALWAYS_UNPACKED, MOST_EXPANSION * used):
            raise UserError(
                f"{self._source} unpacks to over {MOST_EXPANSION} times its size, which is the "
                "limit, and far more than ratings do. If it is sound, unpack it first."
            )
        return size


def line_blocks(source: Source, encoding: str, skip: int = 0) -> Iterator[tuple[bytes, range]]:
    """Yield blocks of whole lines in UTF-8, each with the range of its line numbers, from 1.

    The first `skip` lines are left out. A line of over `LONGEST_LINE` bytes is an error.
    """
    with source.open(encoding) as stream:
        first = 1 + sum(1 for _ in islice(stream, skip))
        while text := stream.read(BLOCK):
            rest = stream.readline(LONGEST_LINE + 1)
            data = (text + rest + "\n" * (not (rest or text).endswith("\n"))).encode()
            after = first + int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
            at = 0
            while end := data.rfind(b"\n", at, at + LONGEST_LINE + 1) + 1:
                at = end
            if at < len(data):
                line = first + data.count(b"\n", 0, at)
                raise UserError(
                    f"{source}, line {line}: longer than the limit of {LONGEST_LINE:,} bytes."
                )
            yield data, range(first, after)
            first = after


def first_lines(source: Source, encoding: str, count: int) -> list[str]:
    """Return up to `count` lines from the file's first `LONGEST_LINE` characters."""
    with source.open(encoding) as stream:
        return stream.read(LONGEST_LINE).split("\n", count)[:count]
