"""The operations on a caller's tensors, against float64."""

import numpy as np
import pytest
import torch

from mf_triton import ops
from mf_triton.errors import UserError
from tests import reference

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
MIXED = ["int8", "fp32", "fp16", "int8"]
ROWS, LR, REG = 48, 0.0625, 0.046875


def rows_of(kind, device, k=16, rows=ROWS, seed=0):
    values = (torch.randn(rows, k, generator=torch.Generator().manual_seed(seed)) / 2).to(device)
    if kind == "mixed":
        return ops.MixedTable(values, MIXED, [rows // 4, rows // 2, rows // 2 + 5, rows])
    return ops.MixedTable(values, "int8") if kind == "int8" else values.to(DTYPES[kind])


def exact(table):
    return (table.read() if isinstance(table, ops.MixedTable) else table).double().cpu().numpy()


def formats_of(table, ending=""):
    if isinstance(table, ops.MixedTable):
        names = np.repeat(table.formats, np.diff([0, *table.ends])).tolist()
    else:
        names = [name for name, dtype in DTYPES.items() if dtype == table.dtype] * len(table)
    return [name + ending * name.endswith("16") for name in names]


def assert_rounded_from(table, wanted, before, ending=""):
    """A row is rounded once, and on a GPU so is a change that is added in 16 bits."""
    formats = formats_of(table, ending)
    allowed = sum(reference.spacings(x, formats) for x in (wanted, wanted - before))
    assert (np.abs(exact(table) - wanted) <= allowed + 2e-6 * (1 + np.abs(wanted))).all()
    assert np.abs(wanted - before).max() > 4 * allowed.max()


def one_each(device, count=40):
    random = torch.Generator().manual_seed(1)
    users, items = (torch.randperm(ROWS, generator=random)[:count] for _ in range(2))
    return [x.to(device) for x in (users, items, 3 * torch.randn(count, generator=random))]


@pytest.mark.parametrize(
    ("users", "items", "k", "stochastic"),
    [
        ("fp32", "fp32", 16, False),
        ("fp16", "fp16", 13, False),
        ("bf16", "fp32", 16, False),
        ("fp16", "fp16", 16, True),
        ("mixed", "fp16", 16, False),
    ],
)
def test_an_epoch_of_sgd(device, users, items, k, stochastic):
    P, Q = rows_of(users, device, k), rows_of(items, device, k, seed=1)
    before, ratings = [np.pad(exact(x), ((0, 0), (0, 1))) for x in (P, Q)], one_each(device)
    triples = zip(*(x.tolist() for x in ratings), strict=True)
    *wanted, steps = reference.train(*before, triples, LR, REG, biases=False)
    loss = ops.sgd_(P, Q, ops.prepare(*ratings), lr=LR, reg=REG, stochastic=stochastic)
    assert loss == pytest.approx(sum(step[0] ** 2 for step in steps), rel=1e-5)
    for table, new, old in zip((P, Q), wanted, before, strict=True):
        assert_rounded_from(table, new[:, :-1], old[:, :-1], "_sr" * stochastic)


def test_biases_are_trained_in_place(device):
    P, Q, ratings = rows_of("fp32", device), rows_of("fp32", device, seed=1), one_each(device)
    biases = P[:, 0].clone(), Q[:, 1].clone()
    before = [np.column_stack([exact(x), exact(b)]) for x, b in zip((P, Q), biases, strict=True)]
    wanted = reference.train(*before, zip(*(x.tolist() for x in ratings), strict=True), LR, REG)
    ops.sgd_(P, Q, ops.prepare(*ratings), lr=LR, reg=REG, biases=biases)
    for own, rows in zip(biases, wanted, strict=False):
        np.testing.assert_allclose(exact(own), rows[:, -1], atol=1e-5)


@pytest.mark.parametrize("kind", ["fp32", "mixed"])
def test_an_epoch_of_the_softmax(device, backend, kind):
    P, Q = rows_of(kind, device, rows=20), rows_of(kind, device, rows=77, seed=1)
    pairs, weights = torch.arange(13, device=device), torch.linspace(1, 2, 13, device=device)
    squares = torch.ones(20, device=device), torch.ones(77, device=device)
    before = [np.pad(exact(x), ((0, 0), (0, 1)), constant_values=1) for x in (P, Q)]
    triples = zip(range(13), range(13), weights.tolist(), strict=True)
    total, gradients = reference.ranking_gradients(
        *before, triples, np.arange(13, 77), 0.25, "softmax"
    )
    wanted, _ = reference.adagrad(*before, gradients, 0.5)
    loss = ops.sampled_softmax_(
        *(P, Q, ops.prepare(pairs, pairs, weights)),
        **{"lr": 0.5, "temperature": 0.25, "negatives": 64, "squares": squares},
        chances=(torch.arange(77, device=device) >= 13).float(),
    )
    error = 2.0**-11 / 0.25 if backend == "triton" else 1e-5  # Tensor cores take fp16.
    assert loss == pytest.approx(total, rel=error)
    for table, sums, rows in zip((P, Q), squares, wanted, strict=True):
        directions = reference.unit(rows[:, :-1])
        rounding = np.linalg.norm(reference.spacings(directions, formats_of(table)), axis=1)
        missed = np.linalg.norm(reference.unit(exact(table)) - directions, axis=1)
        assert (missed <= error + 2 * rounding).all()
        np.testing.assert_allclose(exact(sums), rows[:, -1], rtol=2 * error)


def test_a_batch_serves_tables_of_any_size_and_repeats_to_the_bit():
    users, items = torch.randint(ROWS, (2, 2000), generator=torch.Generator().manual_seed(0))
    batch, found = ops.prepare(users, items, users % 5), []
    users.zero_()  # The batch has its own copy.
    for rows, seed in ((ROWS, 0), (200, 0), (ROWS, 0), (ROWS, 1)):
        P, Q = rows_of("fp32", "cpu", rows=rows), rows_of("fp32", "cpu", rows=rows, seed=1)
        spare = P[ROWS:].clone()
        losses = [ops.sgd_(P, Q, batch, lr=0.02, seed=seed + n) for n in range(5)]
        assert losses[-1] < losses[0] / 4 and torch.equal(P[ROWS:], spare)
        found.append(P)
    assert torch.equal(found[0], found[2]) and not torch.equal(found[0], found[3])


def test_a_view_that_is_not_aligned_is_trained_in_place():
    memory, Q = torch.zeros(ROWS * 16 + 2, dtype=torch.float16), rows_of("fp16", "cpu", seed=1)
    P, twins = memory[1:-1].view(ROWS, 16), (rows_of("fp16", "cpu"), Q.clone())
    P.copy_(twins[0])
    for tables in ((P, Q), twins):
        ops.sgd_(*tables, ops.prepare(*one_each("cpu")), lr=LR)
    assert torch.equal(P, twins[0]) and memory[0] == memory[-1] == 0


def test_autograd_is_told_of_a_change():
    P, Q = rows_of("fp32", "cpu").requires_grad_(), rows_of("fp32", "cpu")
    loss = P.square().sum()
    with torch.no_grad():
        ops.sgd_(P, Q, ops.prepare(*one_each("cpu")), lr=LR)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize(
    ("queries", "items", "width"),
    [("fp32", "fp32", 13), ("bf16", "fp16", 16), ("int8", "mixed", 16)],
)
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_the_best_items(device, queries, items, width, layout):
    asked, offered = rows_of(queries, device, width, 9), rows_of(items, device, width, 70, 1)
    bias = torch.linspace(-1, 1, 70, device=device)
    mask = torch.rand(9, 70, generator=torch.Generator().manual_seed(0)) < 0.3
    mask[4, 2:] = True
    bias[69], exclude = -torch.inf, mask.to_sparse(layout=layout).to(device)
    scores, indices = ops.top_k(asked, offered, 5, bias, exclude)
    wanted = np.where(mask, -np.inf, exact(asked) @ exact(offered).T + exact(bias))
    best = np.argsort(-wanted, kind="stable")[:, :5]
    values = np.take_along_axis(wanted, best, 1)
    assert (scores.dtype, indices.dtype) == (torch.float32, torch.int64) and scores.device == device
    assert indices.tolist() == np.where(np.isinf(values), -1, best).tolist()
    np.testing.assert_allclose(exact(scores), values, atol=1e-5)


def test_ties_go_to_the_earlier_item_and_stored_zeros_are_left_out(device):
    ones = torch.ones(6, 8, device=device)
    entries = torch.tensor([[0, 0], [1, 0]]), torch.tensor([0.0, 4.0]), (1, 6)
    exclude = torch.sparse_coo_tensor(*entries, check_invariants=True).to(device)
    assert ops.top_k(ones[:1], ones, 3, exclude=exclude)[1].tolist() == [[2, 3, 4]]
    assert ops.top_k(ones[:0], ones, 3)[0].shape == (0, 3)
    assert ops.top_k(ones.T, ones.T, 2)[1].tolist() == [[0, 1]] * 8


@pytest.mark.parametrize(("formats", "k"), [(MIXED, 16), (["bf16", "fp32"] * 2, 13)])
def test_a_table_is_read_added_to_and_promoted(device, formats, k):
    values = rows_of("fp32", device, k)
    table = ops.MixedTable(values, formats, [10, 20, 20, ROWS])
    assert_rounded_from(table, exact(values), 0 * exact(values))
    rows = torch.tensor([[47, 0], [10, 47]], device=device)
    assert torch.equal(table.read(rows), table.read()[rows])
    before, changes = exact(table), rows_of("fp32", device, k, 4, 2)
    wanted = before.copy()
    np.add.at(wanted, rows.flatten().tolist(), exact(changes))
    assert_rounded_from(table.add_(rows.flatten(), changes), wanted, before, "_sr")
    assert np.array_equal(exact(table)[11:47], before[11:47])
    before, size = exact(table), table.nbytes
    assert table.promote([0, 1]).formats[:2] == [{"int8": "fp16"}.get(formats[0], "fp32"), "fp32"]
    np.testing.assert_allclose(exact(table), before, rtol=2.0**-11)
    assert table.nbytes > size


@pytest.mark.parametrize("format", ["int8", "fp16", "bf16"])
def test_changes_far_below_a_step_add_up(device, format):
    start = torch.tensor([4.0, *[1.0] * 15], device=device).repeat(500, 1)
    table, change = ops.MixedTable(start, format), torch.zeros_like(start)
    gap = 4 / 127 if format == "int8" else float(reference.spacing(1.0, format))
    change[:, 1:], before = gap / 8, table.read()
    for seed in range(4):
        table.add_(torch.arange(500, device=device), change, seed=seed)
    assert float((table.read() - before)[:, 1:].mean()) == pytest.approx(gap / 2, rel=0.1)


def sgd(P, Q, batch=None, function=ops.sgd_, **options):
    return function(P, Q, batch or ops.prepare(*one_each("cpu")[:2]), **{"lr": LR} | options)


ONE = torch.tensor([1])
MISTAKES = {
    "strides": lambda P, Q: sgd(P[:, ::2], Q[:, :8].contiguous()),
    "float64": lambda P, Q: sgd(P, Q.double()),
    "shape": lambda P, Q: sgd(P, Q[0]),
    "16 values, and one of Q 8": lambda P, Q: sgd(P, Q[:, :8].contiguous()),
    "on meta": lambda P, Q: sgd(P, Q.to("meta")),
    "dense tensor": lambda P, Q: sgd(P, Q.numpy()),
    "out of range for the 9 rows of Q": lambda P, Q: sgd(P, Q[:9]),
    "share memory": lambda P, Q: sgd(P, P[:]),
    "no_grad": lambda P, Q: sgd(P, Q.clone().requires_grad_()),
    "bf16 go only": lambda P, Q: sgd(P.half(), Q.bfloat16()),
    "lr=nan": lambda P, Q: sgd(P, Q, lr=float("nan")),
    "seed=-1": lambda P, Q: sgd(P, Q, seed=-1),
    "ops.prepare": lambda P, Q: sgd(P, Q, (ONE, ONE)),
    "biases.1. has the shape": lambda P, Q: sgd(P, Q, biases=(torch.zeros(ROWS), torch.zeros(3))),
    "reg must be 0": lambda P, Q: sgd(P, Q, None, ops.sampled_softmax_, reg=0.1),
    "multiple of 64": lambda P, Q: sgd(P, Q, None, ops.sampled_softmax_, negatives=100),
    "above 0": lambda P, Q: sgd(P, Q, ops.prepare(ONE, ONE, -ONE), ops.sampled_softmax_),
    "index -1": lambda P, Q: ops.prepare(ONE, -ONE),
    "must be torch.int64": lambda P, Q: ops.prepare(ONE.float(), ONE),
    "infinite or NaN": lambda P, Q: ops.prepare(ONE, ONE, ONE / 0),
    "k=49": lambda P, Q: ops.top_k(P, Q, 49),
    "items has values": lambda P, Q: ops.top_k(P, Q / 0, 1),
    "sparse tensor": lambda P, Q: ops.top_k(P, Q, 1, exclude=P @ Q.T > 0),
    "exclude has the shape": lambda P, Q: ops.top_k(P, Q, 1, exclude=P.to_sparse()),
    "index 48": lambda P, Q: ops.MixedTable(P).add_(48 * ONE, Q[:1]),
    "ends must rise": lambda P, Q: ops.MixedTable(P, "fp16", [30, 20, ROWS]),
    "too large": lambda P, Q: ops.MixedTable(1e6 * P),
    "group=1": lambda P, Q: ops.MixedTable(P).promote([1]),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_named_and_changes_nothing(words):
    P, Q = rows_of("fp32", "cpu"), rows_of("fp32", "cpu")
    with pytest.raises(UserError, match=words):
        MISTAKES[words](P, Q)
    assert torch.equal(P, rows_of("fp32", "cpu")) and torch.equal(P, Q)


def test_a_promotion_that_would_overflow_changes_nothing():
    table = ops.MixedTable(torch.full((2, 8), 1e5), "int8")
    with pytest.raises(UserError, match="too large for fp16"):
        table.promote([0])
    assert table.formats == ["int8"] and table.read().allclose(torch.tensor(1e5))


def test_compile_calls_the_operations_as_they_are():
    def trained(P, Q):
        table, indices = ops.MixedTable(P, "fp32"), torch.tensor([1, 2])
        batch = ops.prepare(indices, indices)
        ops.sgd_(table, Q, batch, lr=0.1)
        ops.sampled_softmax_(table, Q, batch, lr=0.1)
        return table.add_(indices, Q[:2], seed=0).read()

    P, Q = torch.randn(2, 9, 16, generator=torch.Generator().manual_seed(0))
    wanted = trained(P, Q.clone())
    assert torch.equal(torch.compile(trained, backend="aot_eager")(P, Q.clone()), wanted)
