"""Per-sample gradients of any model, from records that run side by side under `torch.func.vmap`.

The model sees a batch of one record, so whatever it does, no record can reach another. A linear
map or an embedding adds a zero, its tap, to its output. The tap's gradient is the `back` that the
formulas need. Any other use of a parameter gets a copy for each record, and so its own gradient.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from sojourn.privacy import nested, unfused
from sojourn.privacy.nested import Batch
from sojourn.privacy.sample_gradients import Terms, Traced, Use

RecordLoss = Callable[[Batch], tuple[Tensor, Tensor]]  # with the record's share of the clip

_TRANSPOSES = (Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]


class Branching(BaseException):
    """The records part ways at an `if`, which only those in `taken` enter.

    It is no Exception, since a model that caught it would treat a record by what others did.
    """

    def __init__(self, taken: Tensor) -> None:
        super().__init__("the records take different branches")
        self.taken = taken


def trace(model: nn.Module, loss_of: RecordLoss, records: Batch) -> Traced:
    """Take batches of one record, stacked along a new first dimension."""
    trained, parts = [p for p in model.parameters() if p.requires_grad], nested.tensors(records)
    count, uses = len(parts[0]), list[Use]()
    copies = [p.detach().expand(count, *p.shape).requires_grad_() for p in trained]
    zeros = torch.zeros(count, device=trained[0].device, requires_grad=True)

    def run(parts: list[Tensor], copies: list[Tensor], zero: Tensor) -> Any:
        record = nested.refilled(records, parts)
        with _Tapping(dict(zip(trained, copies, strict=True)), zero, uses) as mode:
            value, share = loss_of(record)
        return value, share, mode.inputs, mode.taps

    # The fused attention kernels have no batched form. Other such operators fall back on a loop.
    with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        values, shares, inputs, taps = torch.vmap(run, randomness="different")(parts, copies, zeros)
    gradients = torch.autograd.grad(values.sum(), [*taps, *copies], allow_unused=True)
    terms = Terms()
    for parameter, gradient in zip(trained, gradients[len(taps) :], strict=True):
        if gradient is not None:
            terms.add_whole(parameter, gradient.to_dense())
    for use, given, back in zip(uses, inputs, gradients, strict=False):
        if back is not None:
            terms.add(use, given.detach(), back)
    return terms.gradients(), shares


class _Tapping(TorchFunctionMode):
    """A mode that taps linear maps and embeddings, and gives all else the record's own copies."""

    def __init__(self, copies: dict[Tensor, Tensor], zero: Tensor, uses: list[Use]) -> None:
        super().__init__()
        self._copies = {id(parameter): copy for parameter, copy in copies.items()}
        self._parameters = {id(copy): parameter for parameter, copy in copies.items()}
        self._zero, self._uses = zero, uses
        self.inputs, self.taps = list[Tensor](), list[Tensor]()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.__bool__:
            return bool(_Unanimous.apply(args[0].detach()))
        reads_attribute = getattr(func, "__name__", "") in ("__get__", "data_ptr")
        if torch.is_grad_enabled() and (not reads_attribute or func in _TRANSPOSES):
            args = [self._own(each) for each in args]
            kwargs = {name: self._own(each) for name, each in kwargs.items()}
        if func in unfused.KERNELS:
            return unfused.KERNELS[func](self._linear, *args, **kwargs)
        if func is functional.linear:
            return self._linear(*args, **kwargs)
        if func is functional.embedding and not kwargs["scale_grad_by_freq"]:
            return self._embedding(*args, **kwargs)
        return func(*args, **kwargs)

    def _own(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._own, value))
        return self._copies.get(id(value), value)

    def _linear(self, input: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
        use = Use(matrix=self._parameters.get(id(weight)), bias=self._parameters.get(id(bias)))
        if weight.ndim != 2 or (use.matrix is None and use.bias is None):
            return functional.linear(input, weight, bias)
        weight = weight if use.matrix is None else use.matrix.detach()
        bias = bias if use.bias is None else use.bias.detach()
        return self._tapped(use, input, functional.linear(input, weight, bias))

    def _embedding(self, ids: Tensor, weight: Tensor, **options: Any) -> Tensor:
        if (table := self._parameters.get(id(weight))) is None:
            return functional.embedding(ids, weight, **options)
        rows = self._tapped(Use(table=table), ids, functional.embedding(ids, table.detach()))
        if (padding := options["padding_idx"]) is None:
            return rows
        return torch.where((ids == padding % len(table))[..., None], rows.detach(), rows)

    def _tapped(self, use: Use, inputs: Tensor, outputs: Tensor) -> Tensor:
        self._uses.append(use)
        self.inputs.append(inputs)
        self.taps.append(self._zero.to(outputs.dtype).expand(outputs.shape))
        return outputs + self.taps[-1]


class _Unanimous(torch.autograd.Function):
    """Lets an `if` test a tensor under `vmap`, as long as all records take the same branch."""

    @staticmethod
    def forward(condition: Tensor) -> Tensor:
        return condition.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> tuple[Tensor, None]:
        taken = args[0].reshape(info.batch_size).bool()
        if taken.any() and not taken.all():
            raise Branching(taken)
        return taken[0], None
