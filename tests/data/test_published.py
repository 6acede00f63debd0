"""The published data sets, on invented files in their layouts."""

import hashlib
import http.server
import io
import threading
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mf_triton.data import movielens, sources
from mf_triton.data.catalogue import Request, load_dataset
from mf_triton.errors import UserError
from mf_triton.settings import DatasetSettings

MOVIES = [
    "1:\n900001,4,2004-03-09\n77,2,2005-11-30\n",
    "2:\n77,5,2005-01-01\n",
    "3:\r\n900001,1,2003-01-01\r\n77,3,2002-02-02\r\n",
    "4:\n",
]
PROBE = {"probe.txt": "3:\n77\n1:\n900001\n"}
BANNER = "%%MatrixMarket matrix coordinate real general\n"
NETFLIX = {
    "per movie": PROBE | {f"training_set/mv_{n:07}.txt": body for n, body in enumerate(MOVIES, 1)},
    "combined": PROBE | {f"combined_data_{n}.txt": body for n, body in enumerate(MOVIES, 1)},
    "matrix market": {
        "netflix_mm": BANNER + "900001 3 3\n77 1  2\n77 2  5\n900001 3  1\n",
        "netflix_mme": BANNER + "900001 3 2\n900001 1  4\n77 3  3\n",
    },
}


def load(name, files=None):
    for file, content in (files or {}).items():
        Path("data", name, file).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name, file).write_bytes(content.encode())
    dataset = load_dataset(
        Request(DatasetSettings(name=name, test_fraction=0, cache_dir=None), "data", 0)
    )
    train = (
        np.repeat(np.arange(len(dataset.user_ids)), np.diff(dataset.offsets)),
        dataset.items,
        dataset.values,
    )
    users, items = dataset.user_ids.to_pylist(), dataset.item_ids.to_pylist()
    return [
        {(users[u], items[i], r) for u, i, r in zip(*x, strict=True)}
        for x in (train, *dataset.held_out.values())
    ]


@pytest.mark.parametrize("block", [3, sources.BLOCK])
@pytest.mark.parametrize("layout", NETFLIX)
def test_the_netflix_probe_is_the_test_set_and_leaves_training(layout, block, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK", block)
    train, test = load("netflix", NETFLIX[layout])
    assert train == {("77", "1", 2), ("77", "2", 5), ("900001", "3", 1)}
    assert test == {("900001", "1", 4), ("77", "3", 3)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"probe.txt": "2:\n900001\n"}, "1 of the 1 pairs.*incomplete"),
        (
            {"combined_data_2.txt": "2:\n77,x,2005-01-01\n"},
            "combined_data_2.txt, line 2: the rating",
        ),
        ({"combined_data_2.txt": "77,5,2005-01-01\n"}, "line 1: expected a head"),
    ],
)
def test_damaged_netflix_files(change, message):
    with pytest.raises(UserError, match=message):
        load("netflix", NETFLIX["combined"] | change)


def test_yahoo():
    files = {
        "trainIdx1.txt": "7|2\n4410\t90\t5100\t13:05:00\n98\t0\t5101\t09:41:00\n8|1\n98\t50\n",
        "validationIdx1.txt": "8|1\n4410\t30\n",
    }
    assert load("yahoo", files) == [
        {("7", "4410", 90), ("7", "98", 0), ("8", "98", 50)},
        {("8", "4410", 30)},
    ]
    with pytest.raises(UserError, match="promise 2 ratings, but it has 1"):
        load("yahoo", {"validationIdx1.txt": "8|2\n4410\t30\n"})


@pytest.mark.parametrize(("name", "file"), [("netflix", "probe.txt"), ("yahoo", "trainIdx1.txt")])
def test_missing_files_are_explained(name, file):
    with pytest.raises(UserError, match=rf"(?s)data/{name}.*{file}.*synthetic_{name}"):
        load(name)


@pytest.fixture
def host(monkeypatch):
    """A loopback server in the place of GroupLens, whose `body` a test may spoil."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("ml-1m/ratings.dat", "5::88::4::970000001\n")
    whole = buffer.getvalue()

    class Handler(http.server.BaseHTTPRequestHandler):
        body, requests = whole, []

        def do_GET(self):
            self.requests.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", str(len(whole)))
            self.end_headers()
            self.wfile.write(self.body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        edition = replace(movielens.EDITIONS["ml1m"], sha256=hashlib.sha256(whole).hexdigest())
        monkeypatch.setitem(movielens.EDITIONS, "ml1m", edition)
        monkeypatch.setattr(movielens, "HOST", f"http://127.0.0.1:{server.server_port}")
        yield Handler
        server.shutdown()


def test_movielens_is_downloaded_once(host):
    assert load("ml1m") == load("ml1m") == [{("5", "88", 4)}]
    assert host.requests == ["/ml-1m.zip"]


@pytest.mark.parametrize(
    ("spoil", "cause"), [(lambda b: b[:40], "did not complete"), (lambda b: b[::-1], "checksum")]
)
def test_a_bad_download_leaves_nothing(host, spoil, cause):
    host.body = spoil(host.body)
    with pytest.raises(UserError, match=cause):
        load("ml1m")
    assert not list(Path("data").iterdir())


def test_an_unpacked_folder_needs_no_download(host):
    Path("data/ml-1m").mkdir(parents=True)
    Path("data/ml-1m/ratings.dat").write_text("1::2::3::4\n")
    assert load("ml1m") == [{("1", "2", 3)}] and not host.requests


def test_an_expired_certificate_is_named(monkeypatch):
    def refuse(*_, **__):
        raise OSError("[SSL: CERTIFICATE_VERIFY_FAILED] certificate has expired")

    monkeypatch.setattr("pooch.retrieve", refuse)
    with pytest.raises(UserError, match=r"certificate has expired\. Get .* put ml-1m\.zip"):
        load("ml1m")


def test_yahoo_as_its_archive_unpacks():
    files = {
        "Webscope/track1/trainIdx1.txt": "7|1\n1\t90\n",
        "Webscope/track1/validationIdx1.txt": "7|1\n1\t30\n",
    }
    assert load("yahoo", files) == [{("7", "1", 90)}, {("7", "1", 30)}]
