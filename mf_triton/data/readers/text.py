"""Text from plain, gzipped and zipped files, in large blocks of whole lines."""

import codecs
import gzip
import io
import zipfile
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TextIO, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_triton.errors import UserError, suggestion

BLOCK = 2**22  # characters
LONGEST_LINE = 2**20
ALWAYS_UNPACKED, MOST_EXPANSION = 2**24, 200  # bytes; and beyond that, times the packed size
BLANKS = " \t\n\N{NO-BREAK SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"

T = TypeVar("T")
Place = Callable[[int], str]  # says where the row at a position came from


def existing(path: str | Path) -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        neighbours = map(str, path.parent.iterdir()) if path.parent.is_dir() else []
        raise UserError(f"The file {path} does not exist.{suggestion(str(path), neighbours)}")
    if not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is a pipe or a device, which cannot be reread. Save it to a file.")
    return path


@dataclass(frozen=True)
class Source:
    path: Path
    member: str | None = None  # of a zip file

    def __str__(self) -> str:
        return f"{self.path} ({self.member})" if self.member else str(self.path)

    def is_parquet(self) -> bool:
        return self.path.is_dir() or self._magic() == b"PAR1"

    @contextmanager
    def open(self, encoding: str) -> Iterator[TextIO]:
        """The text, without its byte order mark, with every kind of line end read as a newline."""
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
        except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
            raise UserError(f"{self} is a damaged or truncated archive: {error}.") from error

    def _magic(self) -> bytes:
        try:
            with self.path.open("rb") as file:
                return file.read(4)
        except OSError as error:
            raise UserError(f"Cannot read {self}: {error.strerror}.") from error

    def _bytes(self, stack: ExitStack) -> Any:
        magic = self._magic()
        file: IO[bytes] = stack.enter_context(self.path.open("rb"))
        if magic.startswith(b"\x1f\x8b"):
            return io.BufferedReader(_Unpacking(gzip.GzipFile(fileobj=file), file, self))
        if magic == b"PK\x03\x04":
            archive = zipfile.ZipFile(file)
            try:
                member = archive.open(self._member_of(archive.namelist()))
                return io.BufferedReader(_Unpacking(member, file, self))
            except RuntimeError as error:  # a password, or a compression that Python lacks
                raise UserError(f"Cannot open {self}: {error}. Unpack it first.") from error
        return file

    def _member_of(self, names: list[str]) -> str:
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


class _Unpacking(io.RawIOBase):
    """An archive's bytes, for as long as they are not out of all proportion to its own."""

    def __init__(self, unpacked: Any, packed: IO[bytes], source: Source) -> None:
        self._unpacked, self._packed, self._source = unpacked, packed, source
        self._start = packed.tell()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size, used = self._unpacked.readinto(buffer), self._packed.tell() - self._start
        if self._unpacked.tell() > max(ALWAYS_UNPACKED, MOST_EXPANSION * used):
            raise UserError(
                f"{self._source} unpacks to over {MOST_EXPANSION} times its size, which is the "
                "limit, and far more than ratings do. If it is sound, unpack it first."
            )
        return size


def line_blocks(
    stream: TextIO, source: Source, first: int = 1, size: int = 0
) -> Iterator[tuple[str, int]]:
    """Blocks of whole lines, each with the number of its first line."""
    while text := stream.read(size or BLOCK):
        rest = stream.readline(LONGEST_LINE + 1)
        if len(rest) > LONGEST_LINE:
            raise _too_long(source, first + text.count("\n"))
        yield text + rest, first
        first += text.count("\n") + 1


def lines_of(text: str, first: int, source: Source, padding: str = " \t") -> tuple[pa.Array, Any]:
    """A block's lines that are not empty, without their padding, and their numbers."""
    lines = pc.split_pattern(pa.array([text], pa.large_string()), "\n").flatten()
    lengths = pc.binary_length(lines).to_numpy()
    if lengths.max() > LONGEST_LINE:
        raise _too_long(source, first + int(lengths.argmax()))
    lines = pc.ascii_trim(lines, padding)
    filled = pc.binary_length(lines).to_numpy() > 0
    return only(filled, lines, first + np.arange(len(lines)))


def mask_of(flags: pa.Array) -> Any:
    return flags.to_numpy(zero_copy_only=False)


def only(wanted: Any, rows: pa.Array, numbers: Any) -> tuple[pa.Array, Any]:
    """The rows in a mask, and their line numbers; without a copy if they are the first so many."""
    count = np.count_nonzero(wanted)
    if wanted[:count].all():
        return rows[:count], numbers[:count]
    return rows.filter(wanted), numbers[wanted]


def read_ahead(blocks: Iterator[T]) -> Iterator[T]:
    """The same blocks, each made on another thread while the one before is being used."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, blocks, None)
        while (block := coming.result()) is not None:
            coming = pool.submit(next, blocks, None)
            yield block


def place_in(source: Source, numbers: Any) -> Place:
    return lambda row: f"{source}, line {numbers[row]}"


def _too_long(source: Source, line: int) -> UserError:
    return UserError(f"{source}, line {line}: longer than the limit of {LONGEST_LINE:,} bytes.")
