"""Recurrent layers: each weight matrix meets each position once."""

from collections.abc import Collection, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from runner.flops.work import Formula, Work
from runner.torch_private import dispatch


def _once(input: Tensor, weights: Sequence[Tensor]) -> int:
    return 2 * prod(input.shape[:-1]) * sum(weight.numel() for weight in weights if weight.dim() == 2)


def _layers(
    hx: Tensor | list[Tensor], params: list[Tensor], num_layers: int, bidirectional: bool, **named: Any
) -> Work:
    """`torch.lstm`, `gru` and `rnn_*`, padded or packed, with the gradients that autograd will need."""
    input = named["input"] if "input" in named else named["data"]
    first_states = [hx] if isinstance(hx, Tensor) else hx
    positions, batch = prod(input.shape[:-1]), first_states[0].shape[1]
    directions = 2 if bidirectional else 1
    per_cell = len(params) // (num_layers * directions)
    cells = [params[start : start + per_cell] for start in range(0, len(params), per_cell)]
    # A backward pass may come much later, and must keep no activation alive till then.
    input_id, state_ids = id(input), [id(state) for state in first_states]
    trained = {id(tensor) for tensor in (input, *first_states, *params) if tensor.requires_grad}

    def without(unwanted: Collection[int]) -> Work:
        needed = trained.difference(unwanted)
        total, input_needs = 0, input_id in needed
        for layer in range(num_layers):
            parts = [
                _cell_backward(cell, positions, batch, input_needs, state_ids, needed)
                for cell in cells[layer * directions : (layer + 1) * directions]
            ]
            total += sum(flops for flops, _ in parts)
            input_needs = any(output_needs for _, output_needs in parts)
        return Work(total)

    return Work(_once(input, params), backward=without(()), backward_without=without)


def _cell_backward(
    cell: list[Tensor], positions: int, batch: int, input_needs: bool, state_ids: list[int], needed: set[int]
) -> tuple[int, bool]:
    """The FLOPs of one direction of one layer, and whether its output needs a gradient."""
    from_input, from_state, *projection = matrices = [weight for weight in cell if weight.dim() == 2]
    gates_need = input_needs or not needed.isdisjoint([*state_ids, *map(id, cell[: len(cell) - len(projection)])])
    state_needs = gates_need or not needed.isdisjoint(map(id, projection))
    # The first position's state is the one given, which seldom needs a gradient.
    later = positions - batch
    multiply_adds = (
        positions * sum(weight.numel() for weight in matrices if id(weight) in needed)
        + positions * input_needs * from_input.numel()
        + (batch * (state_ids[0] in needed) + later * state_needs) * from_state.numel()
        + (batch * gates_need + later * state_needs) * sum(weight.numel() for weight in projection)
    )
    return 2 * multiply_adds, state_needs


def _library_backward(input: Tensor, weight: list[Tensor], output_mask: Sequence[bool], **_: Any) -> int:
    """Reached only where the forward pass ran before the count began."""
    return _once(input, weight) * (any(output_mask[:3]) + output_mask[3])


def _unpacked(packed: Any) -> list[Tensor]:
    """The two matrices of a dynamically quantised cell, or the one of a quantised linear layer."""
    if dispatch.script_class_name(packed) == "LinearPackedParamsBase":
        return [torch.ops.quantized.linear_unpack(packed)[0]]
    return [matrix for part in packed.__getstate__()[0][4] for matrix in _unpacked(part)]


def _quantised(input: Tensor, packed: Sequence[Any]) -> Work:
    matrices = [matrix for each in packed for matrix in _unpacked(each)]
    return Work(_once(input, matrices), dtype="int8" if matrices[0].is_quantized else None)


NAMED: dict[str, Formula] = {
    **dict.fromkeys(("aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu"), _layers),
    **dict.fromkeys(("aten::_cudnn_rnn", "aten::miopen_rnn"), lambda input, weight, **_: _once(input, weight)),
    **dict.fromkeys(("aten::_cudnn_rnn_backward", "aten::miopen_rnn_backward"), _library_backward),
    "aten::_lstm_mps": lambda input, params, **_: _once(input, params),
    "aten::lstm_mps_backward": lambda input, params, **_: 2 * _once(input, params),
    "aten::mkldnn_rnn_layer": lambda input, weight0, weight1, **_: _once(input, (weight0, weight1)),
    "aten::mkldnn_rnn_layer_backward": lambda input, weight1, weight2, **_: 2 * _once(input, (weight1, weight2)),
    **dict.fromkeys(
        ("aten::quantized_lstm", "aten::quantized_gru"),
        lambda params, **named: _quantised(named["input"] if "input" in named else named["data"], params),
    ),
    **dict.fromkeys(
        (f"quantized::quantized_{cell}_cell_dynamic" for cell in ("lstm", "gru", "rnn_relu", "rnn_tanh")),
        lambda input, w_ih, w_hh, **_: _quantised(input, (w_ih, w_hh)),
    ),
}
