"""A model's front: the frozen layers whose outputs depend on nothing but a record's inputs.

The model's own `forward` always runs, so it may be any Python. Only the calls of these layers are
skipped, and answered with what they gave before. Trials on public records find the layers, and
those of their outputs that the rest of the model reads, which are the features.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from sojourn.privacy.torch_models import preserved, seeded
from sojourn.tasks import cost
from sojourn.tasks.batches import Nest, mapped, tensors_in
from sojourn.tasks.prepared import TRIAL_RECORDS, PreparedTask
from sojourn.tasks.task import CPU

MIN_SAVED_SHARE = 0.1  # of a forward pass's operations
MIN_OPERATIONS_PER_VALUE = 4  # below this, reading a feature is no quicker than computing it

Answer = Callable[..., Any]  # to a layer's call, given the layer and its arguments


class Featured(NamedTuple):
    """A batch's inputs, with the features that the front gives for them."""

    inputs: Nest
    features: tuple[Tensor, ...]


@dataclass(frozen=True)
class Output:
    """One tensor that a layer of the front returns.

    source: a feature is `kept`. Any other is stood in for by NaN, which would show if it were read:
        a single one that is `expanded`, or a `full` tensor if the model needs to write to it.
    """

    shape: tuple[int, ...]  # for one record, if it has a row for each
    dtype: torch.dtype
    has_rows: bool
    source: Literal["kept", "expanded", "full"] = "kept"

    def stand_in(self, records: int, device: torch.device) -> Tensor:
        shape = (records, *self.shape) if self.has_rows else self.shape
        nan = torch.full((), torch.nan, dtype=self.dtype, device=device).expand(shape)
        return nan.contiguous() if self.source == "full" else nan


@dataclass(frozen=True)
class _Call:
    layer: nn.Module
    leaves: list[Any]  # tensors as they are recorded, and Outputs in a plan
    form: TreeSpec
    is_steady: bool = True  # neither chance nor a gradient has come into it


class _Recorded(Exception):
    """Ends a forward pass once the front has run."""


@dataclass
class Front:
    model: nn.Module
    layers: list[nn.Module]
    is_private: bool  # so nothing that a layer writes may last
    collates: bool
    plan: list[_Call] = field(default_factory=list)
    input_shapes: Any = None  # of a record, if the trials have seen no others

    @property
    def kept(self) -> list[Output]:
        outputs = (leaf for call in self.plan for leaf in call.leaves if isinstance(leaf, Output))
        return [output for output in outputs if output.source == "kept"]

    @contextlib.contextmanager
    def skipped(self) -> Iterator[None]:
        """Let the model take Featured inputs for a block. It still takes plain ones too.

        The layers leave the model meanwhile, so DP-SGD does not copy their weights at each step.
        They keep the mode that they are in.
        """
        places = dict.fromkeys(_places(self.model, set(self.layers).__contains__))
        self._for_plain_inputs: Answer = self._run
        for parent, name, layer in places:
            parent._modules[name] = _StandIn(self, layer)
        try:
            with self.model.register_forward_pre_hook(self._unpack, prepend=True):
                yield
        finally:
            self.answer: Answer = self._run
            for parent, name, layer in places:
                parent._modules[name] = layer

    def features(self, inputs: Nest) -> list[Tensor]:
        """Compute them within `skipped`, or return none if these inputs are unlike the trials'."""
        if self.input_shapes not in (None, _shapes(inputs)):
            return []
        with preserved(self.model, self.layers if self.is_private else None), torch.no_grad():
            calls = self.record(inputs, stop_after=len(self.plan))
        if [(c.layer, c.form) for c in calls] != [(c.layer, c.form) for c in self.plan]:
            return []
        found = self.select(calls)
        forms = [(tensor.shape[1:], tensor.dtype) for tensor in found]
        return found if forms == [(each.shape, each.dtype) for each in self.kept] else []

    def select(self, calls: list[_Call]) -> list[Tensor]:
        pairs = zip(_leaves(self.plan), _leaves(calls), strict=True)
        return [leaf for plan, leaf in pairs if isinstance(plan, Output) and plan.source == "kept"]

    def record(
        self, inputs: Nest, stop_after: int = -1, has_drawn: Callable[[], bool] = bool
    ) -> list[_Call]:
        """Run the model within `skipped`, and return what the layers gave."""
        calls: list[_Call] = []

        def answer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            leaves, form = tree_flatten(outputs := layer(*args, **kwargs))
            trains = any(tensor.requires_grad for tensor in tensors_in((args, kwargs, leaves)))
            copies = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            calls.append(_Call(layer, copies, form, not (trains or has_drawn())))
            if len(calls) == stop_after:
                raise _Recorded
            return outputs

        self._for_plain_inputs = answer
        try:
            with contextlib.suppress(_Recorded):
                self.model(inputs)
        finally:
            self._for_plain_inputs = self._run
        return calls

    def _unpack(self, _: nn.Module, args: tuple[Any, ...]) -> Any:
        if not (args and isinstance(args[0], Featured)):
            self.answer = self._for_plain_inputs
            return None
        inputs, features = args[0]
        self.answer = partial(_replay, iter(self.plan), iter(features), features[0])
        return (inputs,)

    def _run(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with preserved(layer if self.is_private else None):
            return layer(*args, **kwargs)


class _StandIn(nn.Module):
    def __init__(self, front: Front, layer: Any) -> None:
        super().__init__()
        self.training = layer.training
        # Closures, so that nothing that walks the model finds the layer.
        self._layer, self._front = lambda: layer, lambda: front

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._front().answer(self._layer(), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer(), name)

    # A model may step through a container of layers without calling it.
    def __iter__(self) -> Iterator[Any]:
        yield from self._layer()

    def __getitem__(self, key: Any) -> Any:
        return self._layer()[key]

    def __len__(self) -> int:
        return len(self._layer())

    def __bool__(self) -> bool:
        return bool(self._layer())


def _replay(
    plan: Iterator[_Call],
    features: Iterator[Tensor],
    first: Tensor,
    layer: nn.Module,
    *_: Any,
    **__: Any,
) -> Any:
    if (call := next(plan, None)) is None or call.layer is not layer:
        raise RuntimeError("the model calls its frozen layers in another order than in the trial")

    def value(leaf: Any) -> Any:
        if not isinstance(leaf, Output):
            return leaf
        return next(features) if leaf.source == "kept" else leaf.stand_in(len(first), first.device)

    return tree_unflatten(list(map(value, call.leaves)), call.form)


def find(task: PreparedTask, constants: Collection[str], is_private: bool) -> Front | None:
    """Return the model's front, if it has one that is worth skipping. The model is on the CPU."""
    state = task.model.state_dict(keep_vars=True)
    changing = {id(tensor): tensor for name, tensor in state.items() if name not in constants}

    def is_frozen(layer: nn.Module) -> bool:
        return changing.keys().isdisjoint(map(id, [*layer.parameters(), *layer.buffers()]))

    layers = _unique(layer for _, _, layer in _places(task.model, is_frozen))
    if not layers:
        return None
    # A model that fails a trial is simply run as it is written.
    with contextlib.suppress(Exception), preserved(task.model):
        trials = _Trials(task, list(changing.values()))
        while layers:
            front = Front(task.model, layers, is_private, task.collates)
            if not (unfit := trials.plan(front)):
                return front if trials.confirm(front) else None
            layers = _unique(
                part
                for layer in layers
                for part in (layer.children() if layer in unfit else [layer])
            )
    return None


class _Trials:
    """Runs a model on a few public records, in both modes and in several batches."""

    def __init__(self, task: PreparedTask, changing: list[Tensor]) -> None:
        self._task, self._changing = task, changing
        rows = np.linspace(0, len(task.test) - 1, TRIAL_RECORDS).astype(int)
        # Alone, a record is padded to its own length.
        alone = [[at, at] for at in range(TRIAL_RECORDS)] if task.collates else []
        self._picks = [list(range(TRIAL_RECORDS)), [3, 0, 0], *alone]
        with seeded(CPU):
            self._batches = [task.test.batch(rows[pick])[0] for pick in self._picks]

    def plan(self, front: Front) -> set[nn.Module]:
        """Give the front its plan, or return those of its layers that do not belong in it."""
        self._task.start_training()
        first = self._record(front, self._batches[0])
        self._perturb()
        again = self._record(front, self._batches[0])
        self._task.model.eval()
        alike = [again, self._record(front, self._batches[0])]
        if unfit := _unsteady(front.layers, first, alike):
            return unfit
        others = [self._record(front, inputs) for inputs in self._batches[1:]]
        leaves = list(zip(*map(_leaves, [first, *others]), strict=True))
        outputs = iter([self._output(versions) for versions in leaves])
        front.plan = [replace(c, leaves=[next(outputs) for _ in c.leaves]) for c in first]
        self._calls = [first, *others]
        shapes = set(map(_shapes, self._batches))
        front.input_shapes = shapes.pop() if len(shapes) == 1 else None
        # A record's features must be its own, whatever the others in its batch.
        storable = iter([self._is_per_record(versions) for versions in leaves])
        self._drop_unread(front)
        return {
            call.layer
            for call in front.plan
            for leaf in call.leaves
            if not next(storable) and getattr(leaf, "source", "kept") == "kept"
        }

    def confirm(self, front: Front) -> bool:
        """Tell whether skipping the front changes no result, and saves enough work."""
        model = self._task.model
        for inputs, calls in zip(self._batches, self._calls, strict=True):
            found = self._results(Featured(inputs, tuple(front.select(calls))), front.skipped)
            if not all(map(_is_close, found, self._results(inputs, contextlib.nullcontext))):
                return False
        features = tuple(front.select(self._calls[0]))
        whole = cost.operations(model, _copied(self._batches[0]))
        with front.skipped():
            saved = whole - cost.operations(model, _copied(Featured(self._batches[0], features)))
        values = sum(feature.numel() for feature in features)
        return saved >= max(MIN_SAVED_SHARE * whole, MIN_OPERATIONS_PER_VALUE * values)

    def _record(self, front: Front, inputs: Nest) -> list[_Call]:
        with front.skipped(), seeded(CPU) as has_drawn:
            return front.record(_copied(inputs), has_drawn=has_drawn)

    def _perturb(self) -> None:
        """Change all that training changes, so that whatever depends on it shows."""
        with seeded(CPU):
            for tensor in self._changing:
                if tensor.is_floating_point():
                    tensor.data.add_(torch.rand_like(tensor), alpha=tensor.shape[1:].numel() ** -1)
                elif tensor.dtype != torch.bool:
                    tensor.data.add_(1)

    def _output(self, versions: tuple[Any, ...]) -> Any:
        if not isinstance(first := versions[0], Tensor):
            return first
        has_rows = all(v.shape[:1] == (len(p),) for v, p in zip(versions, self._picks, strict=True))
        return Output(tuple(first.shape[has_rows:]), first.dtype, has_rows)

    def _is_per_record(self, versions: tuple[Any, ...]) -> bool:
        if not isinstance(first := versions[0], Tensor):
            return isinstance(first, bool | int | float | str | None) and len(set(versions)) == 1
        pairs = zip(versions, self._picks, strict=True)
        return self._output(versions).has_rows and all(_is_close(v, first[p]) for v, p in pairs)

    def _drop_unread(self, front: Front) -> None:
        """Stop keeping each output without which the results stay exactly the same."""

        def results() -> list[Tensor]:
            features = tuple(front.select(self._calls[0]))
            return self._results(Featured(self._batches[0], features), front.skipped)

        expected = results()
        for call in front.plan:
            for at, kept in enumerate(call.leaves):
                if not (isinstance(kept, Output) and kept.dtype.is_floating_point):
                    continue
                for source in ("expanded", "full"):
                    call.leaves[at] = replace(kept, source=source)
                    with contextlib.suppress(Exception):
                        if all(map(torch.equal, results(), expected)):
                            break
                else:
                    call.leaves[at] = kept

    def _results(self, inputs: Nest, within: Callable[[], Any]) -> list[Tensor]:
        """Return the outputs in both modes, and the gradients."""
        model = self._task.model
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        model.eval()
        with within(), preserved(model), seeded(CPU), torch.no_grad():
            tested = tensors_in(model(_copied(inputs)))
        self._task.start_training()
        with within(), preserved(model), seeded(CPU):
            outputs = tensors_in(model(_copied(inputs)))
            total = sum(each.sum() for each in outputs if each.requires_grad)
            gradients = torch.autograd.grad(total, trained, materialize_grads=True)  # type: ignore[arg-type]
        return [each.detach().to_dense() for each in (*tested, *outputs, *gradients)]


def _unsteady(
    layers: list[nn.Module], first: list[_Call], others: list[list[_Call]]
) -> set[nn.Module]:
    """Return the layers that were never called, or that do not always give the same."""

    def by_layer(calls: list[_Call]) -> dict[nn.Module, list[_Call]]:
        found = defaultdict(list)
        for call in calls:
            found[call.layer].append(call)
        return found

    def is_steady(calls: list[_Call], *repeats: list[_Call]) -> bool:
        if not calls or not all(call.is_steady for each in (calls, *repeats) for call in each):
            return False
        own, *again = (tensors_in(_leaves(each)) for each in (calls, *repeats))
        return all(len(each) == len(own) and all(map(_is_close, each, own)) for each in again)

    passes = list(map(by_layer, [first, *others]))
    return {layer for layer in layers if not is_steady(*(each[layer] for each in passes))}


def _is_close(found: Tensor, expected: Tensor) -> bool:
    """Allow for rounding alone, which differs with a batch's size and a layer's kernel."""
    if found.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(found, expected)
    rounding = max(1e-4, 4 * torch.finfo(expected.dtype).eps)
    found, expected = found.detach().double(), expected.detach().double()
    difference = torch.where(found == expected, 0, found - expected)
    return bool(difference.norm() <= rounding * expected.nan_to_num(0, 0, 0).norm())


def _places(
    parent: nn.Module, is_wanted: Callable[[nn.Module], bool]
) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    """Yield the outermost wanted layers, each with its parent and its name there."""
    for name, layer in parent._modules.items():
        if layer is not None:
            yield from [(parent, name, layer)] if is_wanted(layer) else _places(layer, is_wanted)


def _unique(layers: Iterator[nn.Module]) -> list[nn.Module]:
    return list(dict.fromkeys(layers))


def _leaves(calls: list[_Call]) -> list[Any]:
    return [leaf for call in calls for leaf in call.leaves]


def _shapes(inputs: Nest) -> tuple[Any, ...]:
    return tuple(tensor.shape[1:] for tensor in tensors_in(inputs))


def _copied(inputs: Nest) -> Nest:
    return mapped(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, inputs)
