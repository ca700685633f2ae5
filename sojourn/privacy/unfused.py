"""torch's recurrent and attention kernels, spelled out on top of a given linear map.

`vmap` cannot batch the recurrent ones, and both hide their linear maps, whose per-sample gradients
are cheap. Each function takes the arguments of the kernel that it stands for.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Linear = Callable[..., Tensor]  # as `functional.linear`
State = tuple[Tensor, ...]  # the hidden state, and an LSTM's cell state
Cell = Callable[[Tensor, Tensor, State], State]  # takes the gates' terms from input and from state

_ATTENTION = inspect.signature(functional.multi_head_attention_forward)


def _lstm(from_input: Tensor, from_state: Tensor, state: State) -> State:
    admit, forget, candidate, emit = (from_input + from_state).chunk(4, dim=-1)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru(from_input: Tensor, from_state: Tensor, state: State) -> State:
    given, held = from_input.chunk(3, dim=-1), from_state.chunk(3, dim=-1)
    reset, keep = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
    candidate = (given[2] + reset * held[2]).tanh()
    return (candidate + keep * (state[0] - candidate),)


def _elman(activation: Callable[[Tensor], Tensor]) -> Cell:
    return lambda from_input, from_state, _: (activation(from_input + from_state),)


def _step(
    cell: Cell,
    linear: Linear,
    inputs: Tensor,
    hidden: Any,
    input_weight: Tensor,
    state_weight: Tensor,
    input_bias: Tensor | None = None,
    state_bias: Tensor | None = None,
) -> Tensor | State:
    state = tuple(hidden) if cell is _lstm else (hidden,)
    from_input = linear(inputs, input_weight, input_bias)
    state = cell(from_input, linear(state[0], state_weight, state_bias), state)
    return state if cell is _lstm else state[0]


def _recur(
    cell: Cell,
    linear: Linear,
    inputs: Tensor,
    hidden: Any,
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    first = tuple(hidden) if cell is _lstm else (hidden,)
    time, directions = int(batch_first), 1 + bidirectional
    each = len(weights) // (layers * directions)
    last: list[State] = []
    for layer in range(layers):
        if layer:
            inputs = functional.dropout(inputs, dropout, training)
        outputs = []
        for order in (1, -1)[:directions]:
            input_weight, state_weight, *rest = weights[len(last) * each :][:each]
            input_bias, state_bias, *projection = rest if has_biases else (None, None, *rest)
            state, states = tuple(part[len(last)] for part in first), []
            for from_input in linear(inputs, input_weight, input_bias).unbind(time)[::order]:
                state = cell(from_input, linear(state[0], state_weight, state_bias), state)
                if projection:
                    state = linear(state[0], *projection), *state[1:]
                states.append(state[0])
            outputs.append(torch.stack(states[::order], dim=time))
            last.append(state)
        inputs = torch.cat(outputs, dim=-1)
    return inputs, *(torch.stack(parts) for parts in zip(*last, strict=True))


def attend(linear: Linear, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """Multi-head attention on sequences of (time, batch, features), or with no batch."""
    given = SimpleNamespace(**_ATTENTION.bind(*args, **kwargs).arguments)
    if given.static_k is not None or given.static_v is not None:
        return functional.multi_head_attention_forward(*args, **kwargs)
    query, key, value = _projected(linear, given)
    mask = _attention_mask(given)
    # These options add keys at the end, which no mask covers.
    extras = [(given.bias_k, given.bias_v)] if given.bias_k is not None else []
    extras += [(key.new_zeros(key.shape[-1]),) * 2] if given.add_zero_attn else []
    for extra in extras:
        key, value = (
            torch.cat([part, end.flatten().expand_as(part[:1])])
            for part, end in zip((key, value), extra, strict=True)
        )
        mask = None if mask is None else functional.pad(mask, (0, 1))
    query, key, value = (
        part.unflatten(-1, (given.num_heads, -1)).movedim(0, -2) for part in (query, key, value)
    )
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if mask is None:
        attention = scores.softmax(dim=-1)
    elif given.need_weights:
        attention = (scores + mask).softmax(dim=-1)
    else:  # torch's kernel then gives zeros, and not NaN, to a query that may see no key
        blind = mask.isneginf().all(dim=-1, keepdim=True)
        attention = (scores + mask.masked_fill(blind, 0)).softmax(dim=-1) * ~blind
    attention = functional.dropout(attention, given.dropout_p, given.training)
    heads = (attention @ value).movedim(-2, 0).flatten(-2)
    outputs = linear(heads, given.out_proj_weight, given.out_proj_bias)
    if not given.need_weights:
        return outputs, None
    return outputs, attention.mean(dim=-3) if given.average_attn_weights else attention


def _projected(linear: Linear, given: SimpleNamespace) -> list[Tensor]:
    sources, weight, bias = (
        (given.query, given.key, given.value),
        given.in_proj_weight,
        given.in_proj_bias,
    )
    if given.use_separate_proj_weight:
        weights = given.q_proj_weight, given.k_proj_weight, given.v_proj_weight
        return [*map(linear, sources, weights, [None] * 3 if bias is None else bias.chunk(3))]
    # The weight stays whole, since `linear` knows parameters and not their parts.
    distinct = {id(source): source for source in sources}
    thirds = {at: linear(each, weight, bias).chunk(3, dim=-1) for at, each in distinct.items()}
    return [thirds[id(source)][place] for place, source in enumerate(sources)]


def _attention_mask(given: SimpleNamespace) -> Tensor | None:
    """Return what the masks add to scores of (batch, heads, queries, keys)."""
    masks = []
    if (pairs := given.attn_mask) is not None:
        heads = *given.query.shape[1:-1], given.num_heads
        masks.append(pairs.unflatten(0, heads) if pairs.ndim == 3 else pairs)
    if given.key_padding_mask is not None:
        masks.append(given.key_padding_mask[..., None, None, :])
    added = [torch.where(m, -torch.inf, 0.0) if m.dtype == torch.bool else m for m in masks]
    return sum(added[1:], added[0]).to(given.query.dtype) if added else None


_CELLS = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": _elman(torch.tanh),
    "rnn_relu": _elman(torch.relu),
}
KERNELS: dict[Callable[..., Any], Callable[..., Any]] = {
    **{getattr(torch, name): partial(_recur, cell) for name, cell in _CELLS.items()},
    **{getattr(torch, f"{name}_cell"): partial(_step, cell) for name, cell in _CELLS.items()},
    functional.multi_head_attention_forward: attend,
}
