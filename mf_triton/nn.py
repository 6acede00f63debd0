"""An embedding in 8 or 16 bits for any PyTorch model, and its optimiser. See `docs/kernels.md`."""

import math
from collections.abc import Callable
from typing import Any, NoReturn, Self
from weakref import WeakSet

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from mf_triton.errors import UserError, check_choice, check_number
from mf_triton.model.formats import Precision
from mf_triton.ops.checks import INDICES, NUMBERS, check_finite, check_indices, check_tensor
from mf_triton.ops.mixed import Stored, blank_table, key_of
from mf_triton.ops.optimisers import RowStep
from mf_triton.ops.tables import DTYPES

__all__ = ["Embedding", "RowAdagrad"]

PRECISIONS = ("int8", "fp16", "bf16")
WIDER_SHARE = 0.1  # of the rows, given counts
NOT_SHARED = (
    "mf_triton.nn.Embedding cannot be trained under DistributedDataParallel, which would not share "
    "its rows' gradients. Train it in one process, or freeze it with requires_grad_(False)."
)
MARK = 1e-19  # the size of a handle's gradient, whose square is too small for fp32 to add to a norm


class Embedding(torch.nn.Module):
    """Like `torch.nn.Embedding`, with rows in "int8", "fp16" or "bf16". `RowAdagrad` trains it.

    Given `counts`, which say how often each row is used, the busiest tenth are in the next wider
    format. Rows start normal, with the deviation `std`.

    The rows are buffers of bytes, so that casting a model leaves them alone. Their gradient is
    sparse, and belongs to a stand-in that has their shape and no memory. That is hidden from
    `parameters()`, so a dense optimiser may be given all of those.

    Attributes:
        handle: the one parameter, whose values mean nothing. Through it, `zero_grad`,
            `requires_grad_` and a change of type reach this module from a model that contains it.
    """

    rows: Tensor | None  # with counts, each index's row in the table, where the busiest are last

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        precision: str = "int8",
        counts: Any = None,
        *,
        std: float = 1.0,
        device: torch.device | str | None = None,
        _values: Tensor | None = None,
    ) -> None:
        super().__init__()
        check_number("num_embeddings", num_embeddings, 1, whole=True)
        check_number("embedding_dim", embedding_dim, 1, whole=True)
        check_number("std", std, 0)
        check_choice("precision", precision, PRECISIONS)
        self.num_embeddings, self.embedding_dim = int(num_embeddings), int(embedding_dim)
        self.precision = precision
        self.handle = torch.nn.Parameter(torch.zeros(embedding_dim, device=device))
        device = self.handle.device
        order = None if counts is None else _by_count(counts, num_embeddings).to(device)
        self.register_buffer("rows", None if order is None else order.argsort().int())
        narrow_rows = math.floor((1 - WIDER_SHARE) * num_embeddings)
        self._ends = [self.num_embeddings] if order is None else [narrow_rows, self.num_embeddings]
        self._formats = [*Precision.parse(precision).tiers[: len(self._ends)]]

        def first_values(part: slice) -> Tensor:
            if _values is None:
                return std * torch.randn(part.stop - part.start, embedding_dim, device=device)
            return _values[part if order is None else order[part]]

        table = blank_table(self._formats, self._ends, self.embedding_dim, device)
        table.fill(first_values)
        if not table.is_finite():
            formats = " or ".join(format.name.lower() for format in self._formats)
            raise UserError(f"Some values are NaN, or too large for {formats}.")
        for format, pool in zip(self._formats, table.pools, strict=False):
            self.register_buffer(format.name.lower(), pool.view(torch.uint8))
        self._stand_in = self._blank_stand_in().requires_grad_()

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, *, precision: str = "int8", counts: Any = None
    ) -> Self:
        """Return an embedding of these values, rounded to nearest, on their device."""
        check_tensor("embeddings", embeddings, NUMBERS, (None, None))
        (rows, width), values = embeddings.shape, embeddings.detach()
        embedding = cls(rows, width, precision, counts, device=values.device, _values=values)
        return embedding.requires_grad_(not freeze)

    @property
    def nbytes(self) -> int:
        """Return the bytes of the rows, with their scales and any map from indices to rows."""
        return sum(buffer.nbytes for buffer in self.buffers())

    def extra_repr(self) -> str:
        formats = " and ".join(format.name.lower() for format in self._formats)
        return f"{self.num_embeddings}, {self.embedding_dim}, in {formats}"

    @torch.compiler.disable
    def forward(self, indices: Tensor) -> Tensor:
        """Return the rows at indices of any shape, with one more dimension for their values."""
        check_tensor("indices", indices, INDICES, device=self.handle.device)
        check_indices("indices", indices, self.num_embeddings)
        rows = indices.flatten() if self.rows is None else self.rows[indices.flatten()]
        if self.handle.requires_grad and torch.is_grad_enabled():
            if DistributedDataParallel._get_active_ddp_module() is not None:
                raise UserError(NOT_SHARED)
            values = _Lookup.apply(self._stand_in, self, rows.to(torch.int64, copy=True))
        else:
            values = self._stored().gather(rows.long())
        return values.view(*indices.shape, self.embedding_dim).to(self.handle.dtype)

    def read(self) -> Tensor:
        """Return a copy of all the rows, in fp32 and in the order of their indices."""
        every = torch.arange(self.num_embeddings, device=self.handle.device)
        return self._stored().gather(every if self.rows is None else self.rows.long())

    def _stored(self) -> Stored:
        pools = {x: getattr(self, x.name.lower()).view(DTYPES[x]) for x in self._formats}
        return Stored(pools, self._ends, self._formats, self.embedding_dim)

    def _blank_stand_in(self) -> Tensor:
        zero = self.handle.new_zeros((), dtype=torch.float32)
        return zero.expand(self.num_embeddings, self.embedding_dim).detach()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move the stand-in with the module. It stays the object that an optimiser holds."""

        def without_casting_bytes(x: Tensor) -> Tensor:
            """`Module.type` casts buffers of integers too."""
            like = fn(x.new_empty(0))
            return fn(x) if x.is_floating_point() or like.dtype == x.dtype else x.to(like.device)

        super()._apply(without_casting_bytes, recurse)
        if self._stand_in.device != self.handle.device:
            gradient, self._stand_in.grad = self._stand_in.grad, None
            self._stand_in.data = self._blank_stand_in()
            self._stand_in.grad = None if gradient is None else gradient.to(self.handle.device)
        return self

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise UserError("mf_triton.nn.Embedding does not work under DataParallel. Use one device.")

    def _is_cleared(self) -> bool:
        """Return whether a `zero_grad` has reached the handle since the latest backward pass.

        That pass left it a tiny negative gradient, which no scaling can turn into +0.
        """
        gradient = self.handle.grad
        return gradient is None or not (gradient[0].signbit() | (gradient[0] != 0))

    def _begin_accumulating(self) -> None:
        if self._stand_in.grad is not None and self._is_cleared():
            self._stand_in.grad = None
        for other in [*_waiting]:
            other._drop_overflow()
        mark = max(MARK, torch.finfo(self.handle.dtype).tiny)
        self.handle.grad = torch.zeros_like(self.handle)
        self.handle.grad[0] = -mark
        self._marked = self.handle.grad._version
        _stepped.discard(self)
        _waiting.add(self)

    def _drop_overflow(self) -> None:
        """Drop a gradient that is not finite if it was cleared, though these rows are not in use.

        `GradScaler` skips the step that would drop it, and would go on skipping every step.
        """
        own, rows = self.handle.grad, self._stand_in.grad
        is_untouched = own is not None and own._version == self._marked  # which needs no wait
        if rows is None or is_untouched or not self._is_cleared():
            return
        if not rows._values().isfinite().all():
            self._stand_in.grad = None

    def _gradient(self) -> Tensor | None:
        """Return the rows' sparse gradient for a step, if they have one.

        A dense optimiser that holds the handle may have stepped and cleared it. That leaves the
        rows' gradient for their own optimiser.
        """
        if self._stand_in.grad is not None and self not in _stepped and self._is_cleared():
            self._stand_in.grad = None
        _stepped.discard(self)
        _waiting.discard(self)
        return self._stand_in.grad


# The embeddings whose rows have a gradient and no step yet, and those whose handle has had one.
_waiting: WeakSet[Embedding] = WeakSet()
_stepped: WeakSet[Embedding] = WeakSet()


def _note_dense_step(optimiser: torch.optim.Optimizer, *_: object) -> None:
    """Note whose handles an optimiser has stepped. A fused one leaves no trace on them."""
    if _waiting:
        held = {id(x) for group in optimiser.param_groups for x in group["params"]}
        _stepped.update(x for x in _waiting if id(x.handle) in held and x.handle.grad is not None)


register_optimizer_step_post_hook(_note_dense_step)


def _by_count(counts: Any, rows: int) -> Tensor:
    """Return the indices from the least used to the most."""
    counts = torch.as_tensor(counts).double()
    check_tensor("counts", counts, NUMBERS, (rows,))
    if not (counts >= 0).all():
        raise UserError("counts must say how often each row is used, so none is negative or NaN.")
    return counts.argsort(stable=True)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, stand_in: Tensor, embedding: Embedding, rows: Tensor) -> Tensor:
        context.embedding = embedding
        context.save_for_backward(rows)
        return embedding._stored().gather(rows)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        embedding, (rows,) = context.embedding, context.saved_tensors
        embedding._begin_accumulating()
        entries = rows[None], gradient.contiguous(), embedding._stand_in.shape
        return torch.sparse_coo_tensor(*entries, check_invariants=False), None, None


class RowAdagrad(torch.optim.Optimizer):
    """Adagrad for `Embedding`s, with one sum for each row, and stochastic rounding.

    For each row x that was looked up, with g its gradient plus `weight_decay` times x:

        sum += mean(g^2);  x -= lr g / (sqrt(sum) + eps)

    `embeddings` are the modules themselves, or groups such as `{"params": [module], "lr": 0.1}`.
    The rounding noise follows from `seed` and the number of steps, so a resumed run repeats it.
    """

    def __init__(
        self,
        embeddings: Any,
        lr: float = 0.01,
        *,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        seed: int = 0,
    ) -> None:
        self._embeddings: dict[Tensor, Embedding] = {}  # by their stand-ins
        defaults = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "seed": seed}
        if isinstance(embeddings, Embedding):
            embeddings = [embeddings]
        super().__init__(embeddings, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_embeddings": self._embeddings}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given, options = param_group["params"], self.defaults | param_group
        modules = [given] if isinstance(given, Embedding) else [*given]
        if others := [type(x).__name__ for x in modules if not isinstance(x, Embedding)]:
            raise UserError(
                f"RowAdagrad takes mf_triton.nn.Embedding modules, and not {others[0]}. "
                "Give other parameters to another optimiser."
            )
        check_number("lr", options["lr"], 0)
        check_number("eps", options["eps"], 0, ends="(]")
        check_number("weight_decay", options["weight_decay"], 0)
        check_number("seed", options["seed"], 0, whole=True)
        stand_ins = {module._stand_in: module for module in modules}
        super().add_param_group(param_group | {"params": [*stand_ins]})
        self._embeddings |= stand_ins

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step the rows that have a gradient. If any is not finite, raise and change nothing."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        members = [(group, x) for group in self.param_groups for x in group["params"]]
        gradients = [self._embeddings[stand_in]._gradient() for _, stand_in in members]
        for values in (x._values() for x in gradients if x is not None):
            check_finite("The gradient", values)
        for n, ((group, stand_in), gradient) in enumerate(zip(members, gradients, strict=True)):
            if gradient is not None:
                state = self._state_of(stand_in)
                state["step"] += 1
                step = RowStep(state["sum"], *(group[x] for x in ("lr", "eps", "weight_decay")))
                key = key_of(group["seed"], n, int(state["step"]))
                self._embeddings[stand_in]._stored().scatter(
                    gradient._indices()[0], gradient._values(), key, stochastic=True, step=step
                )
        return loss

    def _state_of(self, stand_in: Tensor) -> dict[str, Any]:
        """Return an embedding's steps and sums, on the device that it is now on."""
        state = self.state[stand_in]
        if not state:
            state |= {"step": 0, "sum": stand_in.new_zeros(len(stand_in))}
        state["sum"] = state["sum"].to(stand_in.device).contiguous()
        check_tensor("The optimiser's state", state["sum"], (torch.float32,), (len(stand_in),))
        return state
