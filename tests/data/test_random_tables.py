"""A random table, in a random dialect, is read as that table or refused."""

import csv
import io
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mf_triton import read_ratings
from mf_triton.data import encoding, sources
from mf_triton.errors import DataWarning, UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:.*can be split at both")
NUMBERS = ["0", "7", "42", "1917", "007", "4.5", "-3", *map(str, (2**32, 2**53 + 1, 2**70))]
WORDS = ["ann", "Ann Lee", "Heat 2", "2 Fast 2", "é", "日本", "Дом 2", "nan", "NA", "=1+1", "a  b"]
MARKS = ["a,b", "a;b", "a|b", "a::b", "Lee, Ann", 'say "x"', '"Al" Live', '5"', "#1", "C#", "%d"]


def random_rows(draw, rated):
    users, items = (draw.choice([NUMBERS, WORDS, MARKS, NUMBERS + WORDS + MARKS]) for _ in "ui")
    pairs = {(draw.choice(users), draw.choice(items)): 0 for _ in range(draw.choice([1, 3, 40]))}
    return [(*pair, draw.randrange(-40, 40) / 4 if rated else 1) for pair in pairs]


def written(rows, rated, draw):
    """As text, and whether that has a header."""
    has_header, delimiter = draw.random() < 0.5, draw.choice([",", ";", "\t", "|", " ", "::"])
    order = draw.sample(range(2 + rated), 2 + rated) if has_header else range(2 + rated)
    lines = [("user", "item", "rating")] * has_header + rows
    quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
    if delimiter == "::" and any("::" in str(field) for row in rows for field in row):
        quoting = csv.QUOTE_ALL
    ending = draw.choice(["\n", "\r\n", "\r", "\n\n"])
    style = {"delimiter": delimiter.replace("::", "\a"), "lineterminator": ending}
    writer = csv.writer(text := io.StringIO(), **style, quoting=quoting)
    writer.writerows([line[at] for at in order] for line in lines)
    return draw.choice(["", "\ufeff"]) + text.getvalue().replace("\a", "::"), has_header


def rows_of(source, **options):
    return [tuple(row.values()) for row in read_ratings(source, **options).to_arrow().to_pylist()]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(sources, "BLOCK", 200)
    monkeypatch.setattr(encoding, "HASHED_TOGETHER", 10)
    monkeypatch.setattr(encoding, "LOOKED_UP_FROM", 5)


@pytest.mark.parametrize("rated", [True, False])
def test_delimited_text(rated, tables=400):
    refused = 0
    for seed in range(tables):
        rows = random_rows(draw := random.Random(seed), rated)
        text, has_header = written(rows, rated, draw)
        Path("r.txt").write_bytes(text.encode())
        try:
            assert rows_of("r.txt", implicit=not rated) == rows, text
        except (UserError, DataWarning):
            assert not has_header, text
            refused += 1
    assert refused < tables / (50 if rated else 8)


def test_other_formats():
    for seed in range(25):
        rows = random_rows(random.Random(seed), rated=True)
        columns = zip(("user", "item", "rating"), zip(*rows, strict=True), strict=True)
        pq.write_table(table := pa.table(dict(columns)), "r.parquet")
        Path("r.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
        assert rows_of("r.parquet") == rows_of("r.jsonl") == rows_of(table) == rows
