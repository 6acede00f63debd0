"""The exchanges, between real processes."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest

from mf_triton import MatrixFactorization
from mf_triton.errors import UserError
from mf_triton.settings import (
    METHODS,
    PRECISIONS,
    RECIPES,
    DistributedSettings,
    MethodSettings,
    Settings,
    TrainSettings,
)
from mf_triton.training.checkpoints import read_header, read_rows
from tests.distributed import scenarios
from tests.helpers import WARM, clicks, planted

DATA = [tuple(column[part] for column in planted()) for part in (slice(5500), slice(5500, None))]
MODES = ["gasgd", "parameter_server", "model_average"]


@pytest.fixture(scope="module")
def run():
    """Runs a scenario on workers, which are kept from test to test."""
    with ProcessPoolExecutor(4, WARM) as pool:

        def run(scenario, workers, distributed, data=DATA, method="fp32", epochs=2, **changes):
            settings = Settings(
                MethodSettings(method) if isinstance(method, str) else method,
                train=TrainSettings(factors=16, epochs=epochs),
                backend="cpu",
            )
            vars(settings).update(changes, distributed=DistributedSettings(**distributed))
            with tempfile.TemporaryDirectory() as folder:
                jobs = [
                    pool.submit(
                        scenarios.as_worker, scenario, folder, rank, workers, settings, data
                    )
                    for rank in range(workers)
                ]
                return [job.result(200) for job in jobs]

        yield run
        for process in pool._processes.values():
            process.kill()


def assert_replicas_agree(workers_rows):
    first = {}
    for rows in workers_rows:
        assert all(
            np.array_equal(first.setdefault(key, values), values) for key, values in rows.items()
        )
    return first


@pytest.mark.parametrize("partition", ["by_user", "by_item", "greedy"])
def test_after_a_sync_every_replica_is_the_damped_sum(run, partition):
    seen = run(scenarios.one_span, 3, {"mode": "gasgd", "partition": partition})
    merged, mixed_counts = assert_replicas_agree([after for _, _, after, _ in seen]), 0
    for key, start in assert_replicas_agree([start for start, *_ in seen]).items():
        change = sum(trained[key] - start for _, trained, _, _ in seen if key in trained)
        steps = np.array([counts.get(key, 0) for *_, counts in seen])
        damping = (
            np.expm1(-0.05 * steps.sum()) / np.expm1(-0.05 * steps).sum() if steps.any() else 0
        )
        np.testing.assert_allclose(merged[key], start + damping * change, atol=1e-6)
        mixed_counts += len(set(steps[steps > 0])) > 1
    assert mixed_counts > 20


@pytest.mark.parametrize("pipeline", [True, False])
def test_every_pushed_change_is_applied_once(run, pipeline):
    options = {
        "mode": "parameter_server",
        "pipeline": pipeline,
        "partition": "greedy",
        "sync_period": 100,
    }
    rows = assert_replicas_agree(run(scenarios.count_with_biases, 3, options))
    for side, ids in (("user", DATA[0][0]), ("item", DATA[0][1])):
        counts = np.sort(np.unique(ids, return_counts=True)[1])
        assert [rows[side, row][-1] for row in range(len(counts))] == (2 * counts).tolist()


def test_a_stalled_worker_does_not_hold_up_the_others(run):
    histories = run(scenarios.with_a_stalled_worker, 3, {"mode": "parameter_server"}, epochs=1)
    assert histories[0][0]["exchange/syncs"] == 16 and histories[0][0]["exchange/staleness"] > 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_with_one_rate_and_agreeing_replicas(run, mode, method):
    precision = PRECISIONS[(METHODS.index(method) + 2 * MODES.index(mode)) % len(PRECISIONS)]
    settings = {
        "method": MethodSettings(
            method, groups=4, first_check=1, interval=1, threshold=1.2, sample=0.5
        )
    }
    train = TrainSettings(factors=16, epochs=6, schedule="bold_driver", init_scale=0.1)
    seen = run(
        scenarios.train,
        2,
        {"mode": mode, "syncs_per_epoch": 4},
        precision=precision,
        train=train,
        **settings,
    )
    assert_replicas_agree([rows for _, rows in seen])
    metrics = [
        [(e["lr"], e["objective"], e["test_rmse"], e["fp32_share"]) for e in history]
        for history, _ in seen
    ]
    assert metrics[0] == metrics[1] and metrics[0][-1][2] < 0.8 * metrics[0][0][2]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("partition", ["by_user", "greedy"])
def test_an_empty_shard_and_fewer_ratings_than_spans(run, mode, partition):
    data = [("a", "x", 1.0), ("b", "x", 4.0), ("b", "y", 5.0)], [("a", "y", 3.0), ("c", "z", 3.0)]
    seen = run(scenarios.train, 4, {"mode": mode, "partition": partition}, data, "mascot", epochs=8)
    assert min(len(rows) for _, rows in seen) == 0
    assert len(assert_replicas_agree([rows for _, rows in seen])) == 4
    assert seen[0][0][-1]["train_rmse"] < seen[0][0][0]["train_rmse"]


@pytest.mark.parametrize(
    ("mode", "partition"),
    [
        ("gasgd", "by_user"),
        ("gasgd", "by_item"),
        ("parameter_server", "greedy"),
        ("model_average", "by_user"),
    ],
)
def test_ranking_is_as_good_on_three_workers_as_on_one(run, mode, partition):
    users, items = clicks()
    data = [
        (users[part], items[part]) for part in (np.arange(len(users)) % 7 > 0, slice(0, None, 7))
    ]
    alone = MatrixFactorization(recipe="ranking", factors=16, epochs=6, backend="cpu")
    alone = alone.fit(data[0], valid=data[1]).history_[-1]
    train = replace(RECIPES["ranking"], factors=16, epochs=6)
    seen = run(
        scenarios.train,
        3,
        {"mode": mode, "partition": partition, "syncs_per_epoch": 4},
        data,
        "mascot",
        train=train,
    )
    rows, last = assert_replicas_agree([rows for _, rows in seen]), seen[2][0][-1]
    assert [np.linalg.norm(row[:-1]) for row in rows.values()] == pytest.approx([1] * 390, abs=2e-3)
    assert last["baseline_ndcg"] == alone["valid_baseline_ndcg"]
    assert last["test_ndcg"] == pytest.approx(alone["valid_ndcg"], rel=0.08)


def test_ranking_with_an_empty_shard(run):
    data = [("a", "x"), ("b", "x"), ("b", "y")], [("a", "y"), ("c", "z")]
    train = replace(RECIPES["ranking"], factors=16, epochs=2)
    for backend in ("cpu", "triton") if find_spec("triton") else ("cpu",):
        seen = run(
            scenarios.train,
            3,
            {"mode": "gasgd", "syncs_per_epoch": 2},
            data,
            "mascot",
            train=train,
            backend=backend,
        )
        assert min(len(rows) for _, rows in seen) == 0 and seen[1][0][-1]["test_recall"] == 1


def assert_checkpoint_holds(folder, workers_rows):
    """Every row, once."""
    found = [
        ((side, row), np.append(factors, column))
        for side, rows, values in read_rows(folder)
        for row, factors, column in zip(rows, values.factors[:], values.columns, strict=True)
    ]
    assert len(assert_replicas_agree([dict(found), *workers_rows])) == len(found) == 280
    assert len(dict(found)) == 280


def test_with_no_shared_folder_the_first_worker_checkpoints_for_all(run, tmp_path):
    seen = run(partial(scenarios.checkpoint_with_no_shared_folder, tmp_path), 2, {"mode": "gasgd"})
    assert_checkpoint_holds(tmp_path / "0", seen)
    assert not list((tmp_path / "1").iterdir())


def test_each_worker_checkpoints_its_rows_and_a_full_disk_leaves_the_last(run, tmp_path):
    scenario = partial(scenarios.checkpoint_until_a_disk_is_full, tmp_path)
    seen = run(scenario, 3, {"mode": "gasgd", "partition": "greedy"}, method="mascot", epochs=3)
    assert all("Cannot write worker 1's part" in x and "too large" in x for _, x in seen)
    assert len(read_header(tmp_path)["trainer"]["history"]) == 2
    (place,) = tmp_path.glob("checkpoint-*")
    assert len(parts := sorted(place.glob("*.distcp"))) == 3
    assert_checkpoint_holds(tmp_path, [rows for rows, _ in seen])

    whole = parts[2].read_bytes()
    at = whole.index(list(read_rows(tmp_path))[-1].values.columns.tobytes())
    for damaged in (whole[:-200], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
        parts[2].write_bytes(damaged)
        with pytest.raises(UserError, match=f"{parts[2].name} is damaged"):
            list(read_rows(tmp_path))
    parts[1].unlink()
    with pytest.raises(UserError, match=f"{parts[1].name} is missing"):
        list(read_rows(tmp_path))


def test_triton_trains_distributed_too(run):
    pytest.importorskip("triton")
    data = planted(20, 12, 120), planted(20, 12, 10)
    seen = run(
        scenarios.train,
        2,
        {"mode": "gasgd", "syncs_per_epoch": 2},
        data,
        "mascot",
        backend="triton",
    )
    assert_replicas_agree([rows for _, rows in seen])
    assert seen[0][0][1]["train_rmse"] < seen[0][0][0]["train_rmse"]


@pytest.mark.parametrize("name", ["ml-latest-small", "jester"])
def test_accuracy_on_real_ratings(run, real_files, name):
    train, test = real_files(name)
    alone = -MatrixFactorization(backend="cpu").fit(train).score(test)
    for mode, within in (("gasgd", 0.005), ("parameter_server", 0.01)):
        history, _ = run(
            scenarios.train, 4, {"mode": mode}, (train, test), "mascot", train=TrainSettings()
        )[0]
        assert history[-1]["test_rmse"] == pytest.approx(alone, rel=within)
