import csv
import io
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from mf_triton import MatrixFactorization
from mf_triton.cli.main import main
from mf_triton.errors import UserError
from mf_triton.model import file

FIXTURES = Path(__file__).parents[1] / "fixtures"
IDS = ["007", "é", "a,b", "=1+1", 'say "x"']
ROWS = [
    (user, item, (3 * u + i) % 5)
    for u, user in enumerate(IDS)
    for i, item in enumerate(IDS)
    if u != i
]


@pytest.fixture
def model():
    model = MatrixFactorization(
        factors=16, epochs=np.int64(20), train_options={"init_scale": 0.3}
    ).fit(ROWS)
    model.save("m")
    return model


@pytest.fixture
def command(capsys):
    def run(*arguments):
        assert main(list(arguments)) == 0
        return list(csv.reader(io.StringIO(capsys.readouterr().out)))

    return run


def test_a_model_comes_back_whole(model):
    loaded = MatrixFactorization.load("m")
    assert loaded.recommend(exclude_rated=False) == model.recommend(exclude_rated=False)
    assert (
        loaded.recommend()["item"].to_pylist() == IDS and loaded.get_params() == model.get_params()
    )
    MatrixFactorization(factors=16).fit([(2**62, 5, 1)]).save("m")
    assert MatrixFactorization.load("m").user_factors()["user"].to_pylist() == [2**62]


def test_bad_files_say_what_they_are(model, monkeypatch):
    whole = Path("m").read_bytes()
    cases = [(whole[:size], "truncated") for size in (0, 5, 100, len(whole) - 1)]
    cases += [
        (b"user,item,rating\n", "not an mf_triton model"),
        (safetensors.numpy.save({"w": np.ones(2)}), "not an mf_triton model"),
    ]
    for content, message in cases:
        Path("bad").write_bytes(content)
        with pytest.raises(UserError, match=message):
            MatrixFactorization.load("bad")
    with monkeypatch.context() as patch:
        patch.setattr(file, "FORMAT_VERSION", 99)
        model.save("bad")
    with pytest.raises(UserError, match="newer.*version 99"):
        MatrixFactorization.load("bad")


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left"), UserError)],
)
def test_an_interrupted_save_leaves_the_old_file(model, monkeypatch, fault, raised):
    def fail(*_):
        raise fault

    before = Path("m").read_bytes()
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(raised):
        model.save("m")
    assert Path("m").read_bytes() == before and [path.name for path in Path().iterdir()] == ["m"]


def test_the_commands_give_the_librarys_numbers_and_the_users_ids(model, command):
    with open("pairs.csv", "w", newline="", encoding="utf-8") as pairs:
        csv.writer(pairs).writerows(
            [("item", "user"), *zip(IDS, IDS[::-1], strict=True), ("é", "7"), ("é", "7")]
        )
    header, *rows = command("predict", "m", "pairs.csv")
    users, items, scores, known, _ = zip(*rows, strict=True)
    assert (
        header[:3] == ["user", "item", "score"]
        and items == (*IDS, "é", "é")
        and known[-2:] == ("false",) * 2
    )
    assert np.array_equal(np.float32(scores), model.predict(users, items))
    assert [row[:2] for row in command("recommend", "m")[1:]] == [[name, name] for name in IDS]
    assert command("recommend", "m", "--user", "=1+1", "--spreadsheet")[1][:2] == ["'=1+1"] * 2
    assert len(command("similar", "m", "--item", "a,b", "-n", "3")) == 4
    Path("r.csv").write_text("new;007;4,5\n")
    assert len(command("recommend", "m", "--fold-in", "r.csv")) == 5
    assert float(dict(command("evaluate", "m", "r.csv"))["mae"]) == model.evaluate("r.csv")["mae"]


def test_the_parquet_export_scores_as_the_model_does(model, command):
    command("export", "m", "out")
    users, items = (pq.read_table(f"out/{name}s.parquet") for name in ("user", "item"))
    user, item = users.to_pylist()[1], items.to_pylist()[2]
    score = (
        float(users.schema.metadata[b"offset"])
        + user["bias"]
        + item["bias"]
        + np.dot(user["factors"], item["factors"])
    )
    assert score == pytest.approx(model.predict(user["user"], item["item"])[0], abs=1e-5)


def test_the_libmf_export_keeps_integer_ids_and_maps_others():
    model = MatrixFactorization(factors=16).fit([("3", "007", 1), ("1", "b", 5), ("3", "b", 4)])
    assert [path.name for path in model.export("out", "libmf")] == ["out", "out.items.csv"]
    lines = {name: rest for name, *rest in map(str.split, Path("out").read_text().splitlines())}
    assert [lines[key] for key in "fmnk"] == [["0"], ["4"], ["2"], ["18"]]
    assert [lines[f"p{n}"][0] for n in range(4)] == list("FTFT")
    index = dict(csv.reader(Path("out.items.csv").read_text().splitlines()))["b"]
    score = np.float64(lines["p3"][1:]) @ np.float64(lines[f"q{index}"][1:])
    assert score == pytest.approx(model.predict(3, "b")[0], abs=1e-5)


def test_damage_anywhere_in_a_model_is_noticed(model):
    whole, random = Path("m").read_bytes(), np.random.default_rng(0)
    wanted, half = model.recommend(exclude_rated=False), len(whole) // 2
    Path("bad").write_bytes(whole[:half].ljust(len(whole), b"\0"))
    with pytest.raises(UserError, match="damaged"):
        MatrixFactorization.load("bad")
    for at in random.integers(len(whole), size=300):
        Path("bad").write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with suppress(UserError):
            assert MatrixFactorization.load("bad").recommend(exclude_rated=False) == wanted


def test_a_model_is_always_the_same_bytes(model):
    for _ in range(12):
        model.save("again")
        assert Path("again").read_bytes() == Path("m").read_bytes()


def test_an_export_that_fails_half_way_leaves_the_earlier_pair(model, monkeypatch):
    model.export("out")
    before, write = {path: path.read_bytes() for path in Path("out").iterdir()}, pq.write_table

    def until_full(table, path):
        if "item" in table.column_names:
            raise OSError(28, "No space left")
        write(table[:1], path)

    monkeypatch.setattr(pq, "write_table", until_full)
    with pytest.raises(UserError, match="No space"):
        model.export("out")
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before
