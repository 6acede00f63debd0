"""The embedding and its optimiser, as a user of PyTorch would try them."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

from mf_triton import nn
from mf_triton.errors import UserError
from tests import reference

INDICES = torch.tensor([[3, 7, 3], [0, 19, 3]])
COUNTS = torch.arange(20).roll(4)  # The busiest are 2 and 3.


def model_of(precision="int8", counts=None):
    torch.manual_seed(0)
    return torch.nn.Sequential(nn.Embedding(20, 16, precision, counts), torch.nn.Linear(16, 1))


def backward(model, indices=INDICES):
    model(indices).square().sum().backward()


def after(steps, **options):
    """The rows after `steps` has been called with a model and its two optimisers."""
    model = model_of(**options)
    steps(model, nn.RowAdagrad([model[0]], lr=0.2), torch.optim.Adam(model.parameters(), lr=0))
    return model[0].read()


def plainly(model, rows, dense):
    backward(model)
    rows.step()


@pytest.mark.parametrize(
    ("precision", "counts", "k"), [("int8", None, 16), ("int8", COUNTS, 13), ("bf16", COUNTS, 16)]
)
def test_two_lookups_and_two_passes_make_one_step_of_adagrad(device, precision, counts, k):
    torch.manual_seed(0)
    embedding = nn.Embedding(20, k, precision, counts).to(device)
    optimiser = nn.RowAdagrad([embedding], lr=0.5, weight_decay=0.1)
    indices, sums = INDICES.to(device), np.zeros(20)
    formats = np.array([precision + "_sr" * (precision != "int8")] * 20, object)
    formats[2:4] = formats[0] if counts is None else {"int8": "fp16_sr", "bf16": "fp32"}[precision]
    for _ in range(2):
        twin = embedding.read().double().cpu().requires_grad_()
        optimiser.zero_grad()
        for look_up, own in ((embedding, indices), (twin.__getitem__, INDICES)):
            (look_up(own[0]) * look_up(own[1])).sum().backward()
            look_up(own.T).sin().sum().backward()
        optimiser.step()
        x, used = twin.detach().numpy(), np.isin(np.arange(20), INDICES)[:, None]
        g = (twin.grad.numpy() + 0.1 * x) * used
        sums += (g**2).mean(axis=1)
        wanted = x - 0.5 * g / (np.sqrt(sums)[:, None] + 1e-10)
        allowed = (reference.spacings(wanted, formats) + 1e-5) * used
        assert (np.abs(embedding.read().cpu().numpy() - wanted) <= allowed).all()


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 0), (2, 1, 3)])
def test_indices_of_any_shape(device, shape):
    embedding = nn.Embedding(20, 16, counts=COUNTS, device=device)
    indices = torch.randint(20, shape, dtype=torch.int32).to(device)
    values = embedding(indices)
    assert values.shape == (*shape, 16) and torch.equal(values, embedding.read()[indices.long()])
    values.mul_(2).sum().backward()
    nn.RowAdagrad([embedding]).step()


def test_the_bytes_are_those_of_narrow_rows():
    model = torch.nn.Sequential(embedding := nn.Embedding(1000, 64))
    optimiser = nn.RowAdagrad([embedding])
    backward(model)
    optimiser.step()
    assert embedding.nbytes == 1000 * 68 and sum(map(torch.numel, model.parameters())) == 64
    assert optimiser.state_dict()["state"][0]["sum"].nbytes == 1000 * 4
    assert len(pickle.dumps(model.requires_grad_(False))) < 1000 * 80
    assert nn.Embedding(1000, 64, counts=range(1000)).nbytes == 900 * 68 + 100 * 128 + 1000 * 4


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("who", range(3), ids=["model", "rows", "dense"])
def test_any_zero_grad_discards_the_gradient(who, to_none):
    def discard(*given):
        backward(given[0], torch.tensor([3, 5]))
        given[who].zero_grad(to_none)

    assert torch.equal(after(lambda *x: (discard(*x), plainly(*x))), after(plainly))
    assert torch.equal(after(lambda *x: (discard(*x), x[1].step())), after(lambda *_: None))


@pytest.mark.parametrize("to_none", [True, False])
def test_a_dense_optimiser_may_hold_all_parameters_and_go_first(to_none):
    def in_turn(model, rows, dense):
        backward(model)
        for optimiser in (dense, rows):
            optimiser.step()
            optimiser.zero_grad(to_none)
        rows.step()

    assert torch.equal(after(in_turn), after(plainly))
    assert not torch.equal(after(plainly), after(lambda *_: None))


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}, {"lr": 0.0}])
def test_the_rows_train_beside_any_kind_of_dense_step(options):
    def in_turn(model, rows, _):
        backward(model)
        for optimiser in (torch.optim.AdamW(model.parameters(), **options), rows):
            optimiser.step()
            optimiser.zero_grad()

    assert torch.equal(after(in_turn), after(plainly))


def test_changing_the_dense_gradients_or_weights_is_no_step_and_no_clearing():
    def added_to(model, rows, _):
        backward(model)
        for parameter in model.parameters():
            parameter.grad.add_(torch.zeros_like(parameter))
        rows.step()

    def rolled_back(model, rows, _):
        backward(model)
        model.zero_grad()
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        rows.step()

    assert torch.equal(after(added_to), after(plainly))
    assert torch.equal(after(rolled_back), after(lambda *_: None))


def test_a_gradient_that_was_used_and_cleared_is_not_used_again():
    def then_idle(model, rows, dense):
        backward(model)
        for _ in range(2):
            dense.step(), rows.step(), model.zero_grad()

    assert torch.equal(after(then_idle), after(plainly))


def test_clipping_the_dense_gradients_leaves_the_rows_theirs():
    def clipped(model, rows, dense):
        backward(model)
        norm = torch.nn.utils.get_total_norm([x.grad for x in model[1].parameters()])
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) == pytest.approx(norm)
        rows.step()

    assert torch.equal(after(clipped), after(plainly))


def test_no_grad_and_freezing():
    model = model_of()
    with torch.no_grad():
        assert not model[0](INDICES).requires_grad
    with torch.inference_mode():
        assert torch.equal(model[0](INDICES), model[0].read()[INDICES])
    assert not model.requires_grad_(False)[0](INDICES).requires_grad
    values = torch.randn(20, 16)
    frozen = nn.Embedding.from_pretrained(values, precision="fp16", counts=COUNTS)
    assert not frozen(INDICES).requires_grad and torch.equal(frozen.read()[3], values[3])
    assert torch.equal(frozen.read()[4:], values[4:].half().float())


def test_a_scaler_unscales_the_gradient_and_skips_an_overflow():
    def scaled(model, rows, dense):
        scaler = torch.amp.GradScaler("cpu")
        for factor in (torch.inf, 1):
            model.zero_grad()
            scaler.scale(factor * model(INDICES).square().sum()).backward()
            scaler.step(dense), scaler.step(rows), scaler.update()

    assert torch.equal(after(scaled), after(plainly))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_overflow_in_a_table_that_is_seldom_used_skips_one_step(set_to_none):
    usual, seldom = model = torch.nn.ModuleList(nn.Embedding(20, 16, "fp16") for _ in range(2))
    rows, scaler, before = nn.RowAdagrad([*model]), torch.amp.GradScaler("cpu"), usual.read()
    for step in range(3):
        model.zero_grad(set_to_none)
        loss = usual(INDICES).sum() + (0 if step else torch.inf * seldom(INDICES).sum())
        scaler.scale(loss).backward()
        scaler.step(rows)
        scaler.update()
    assert scaler.get_scale() == 2**15 and (usual.read() < before)[INDICES].all()


def test_autocast_and_casting_change_the_output_and_not_the_rows():
    model = model_of("fp16")
    before = model[0].read()
    with torch.autocast("cpu", torch.bfloat16):
        assert model(INDICES).dtype == torch.bfloat16
    assert model.bfloat16()[0](INDICES).dtype == torch.bfloat16
    assert torch.equal(model.double()[0].read(), before)
    plainly(model, nn.RowAdagrad([model[0]]), None)
    assert not torch.equal(model[0].read(), before)


def test_compile_around_it():
    compiled = after(lambda model, *x: plainly(torch.compile(model, backend="aot_eager"), *x))
    assert torch.equal(compiled, after(plainly))


def test_a_scheduler_sets_the_rate():
    def halved(model, rows, dense):
        rows.param_groups[0]["lr"] = 0.4
        torch.optim.lr_scheduler.ConstantLR(rows, 0.5)
        plainly(model, rows, dense)

    assert torch.equal(after(halved), after(plainly))


@pytest.mark.parametrize("counts", [None, COUNTS])
def test_a_saved_run_and_a_copy_go_on_to_the_bit(counts):
    model, resumed = (
        model_of(counts=counts),
        model_of(counts=None if counts is None else 20 - counts),
    )
    optimiser, fresh = nn.RowAdagrad([model[0]], lr=0.2), nn.RowAdagrad([resumed[0]])
    plainly(model, optimiser, None)
    optimiser.zero_grad()
    torch.save([model.state_dict(), optimiser.state_dict()], file := io.BytesIO())
    for owner, state in zip((resumed, fresh), torch.load(io.BytesIO(file.getvalue())), strict=True):
        owner.load_state_dict(state)
    runs = (model, optimiser), (resumed, fresh), copy.deepcopy((model, optimiser))
    for run in runs:
        plainly(*run, None)
    assert all(torch.equal(run[0][0].read(), model[0].read()) for run in runs)
    for other in (nn.Embedding(20, 16, "fp16", counts), nn.Embedding(20, 15, "int8", counts)):
        with pytest.raises(RuntimeError, match="Missing|size mismatch"):
            other.load_state_dict(model[0].state_dict())


def test_threads_do_not_change_a_step(monkeypatch):
    monkeypatch.setattr("mf_triton.ops.cpu.lookups.FOR_A_THREAD", 1)
    alone = after(plainly)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    assert torch.equal(after(plainly), alone)


def test_training_under_ddp_is_refused(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        with pytest.raises(UserError, match="DistributedDataParallel"):
            torch.nn.parallel.DistributedDataParallel(model_of())(INDICES)
    finally:
        torch.distributed.destroy_process_group()


def test_mistakes():
    model = model_of()
    before, optimiser = model[0].read(), nn.RowAdagrad([model[0]])
    for index in (20, -1):
        with pytest.raises(IndexError, match=f"index {index}, out of range for 20"):
            model(torch.tensor([index]))
    (model(INDICES).sum() / 0).backward()
    for words, mistake in {
        "infinite or NaN": optimiser.step,
        "must be torch.int64": lambda: model(INDICES.float()),
        "precision=int4": lambda: nn.Embedding(5, 8, "int4"),
        "counts has the shape": lambda: nn.Embedding(5, 8, counts=[1, 2]),
        "another optimiser": lambda: nn.RowAdagrad(model.parameters()),
        "lr=-1": lambda: nn.RowAdagrad([model[0]], lr=-1),
    }.items():
        with pytest.raises(UserError, match=words):
            mistake()
    assert torch.equal(model[0].read(), before)


def test_casting_every_tensor_leaves_the_rows():
    embedding = nn.Embedding(20, 8, counts=COUNTS)
    before = embedding.read()
    assert torch.equal(embedding.type(torch.float64).read(), before)
    assert embedding(INDICES).dtype == torch.float64
