"""A mask or a bias as the arguments of `npu_fusion_attention`, which skips tiles only where the host says so."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from runner.flops.formulas.ascend_attention import CAUSAL_TOP_LEFT
from runner.flops.work import HIDES
from runner.torch_private.tensors import version_of

# These three are from the operator's manual.
ALLOWS_EMPTY_ROWS = 2
MOST_DOCUMENTS = 1024
TRIANGLE_SIDE = 2048
ABSORBS_SCORES = -(2.0**24)


@dataclass(frozen=True)
class Plan:
    options: dict[str, Any] = field(default_factory=dict)
    """For the operator and its gradient."""
    layout: str = "BSND"
    tops: Tensor | None = None
    """Each row's largest bias, which has been subtracted from the row."""
    even_rows: Tensor | None = None
    """Those that a finite number hides whole. They attend evenly, as a query of zeros does."""


_PLANS: WeakKeyDictionary[torch.UntypedStorage, tuple[object, Plan]] = WeakKeyDictionary()


def plan_for(mask: Tensor | None, query: Tensor, key: Tensor, scale: float, may_read: bool, may_pack: bool) -> Plan:
    """Reading a mask waits for the device, so it is done once for all layers, and only where each write shows."""
    if mask is None:
        return Plan()
    shape = (*query.shape[:3], key.shape[2])
    if not may_read or (version := version_of(mask)) is None or _is_capturing(mask.device):
        return _dense(mask, shape, query.dtype, scale)
    asked = (version, mask.storage_offset(), mask.shape, mask.stride(), mask.dtype, shape, query.dtype, scale, may_pack)
    known = _PLANS.get(mask.untyped_storage())
    if not known or known[0] != asked:
        plan = _sparse(_dense(mask, shape, query.dtype, scale), shape, may_pack)
        known = _PLANS[mask.untyped_storage()] = asked, plan
    return known[1]


def _is_capturing(device: torch.device) -> bool:
    return device.type == "npu" and torch.get_device_module(device).is_current_stream_capturing()


def _dense(mask: Tensor, shape: tuple[int, ...], dtype: torch.dtype, scale: float) -> Plan:
    """For any values."""
    mask = mask[(None,) * (4 - mask.ndim)]
    mask = mask.expand(*mask.shape[:2], *shape[2:])
    if mask.dtype == torch.bool:
        return Plan(_hiding(~mask, shape))
    tops = mask.amax(-1, keepdim=True).float()
    bias = mask - tops
    hidden = ~(bias > HIDES)
    # The operator scales the bias with the scores.
    pse = bias.masked_fill_(hidden, 0).div_(scale).clamp_(min=torch.finfo(dtype).min).to(dtype)
    options = _hiding(hidden, shape) | {"pse": pse.expand(-1, *shape[1:])}
    return Plan(options, tops=tops, even_rows=tops < ABSORBS_SCORES)


def _hiding(hidden: Tensor, shape: tuple[int, ...]) -> dict[str, Any]:
    return {"atten_mask": hidden if hidden.shape[1] == 1 else hidden.expand(shape), "inner_precise": ALLOWS_EMPTY_ROWS}


def _sparse(plan: Plan, shape: tuple[int, ...], may_pack: bool) -> Plan:
    """Without what these values do not need, and with the band or the documents that they show."""
    options = dict(plan.options)
    if "pse" in options and not options["pse"].any():
        del options["pse"]
    if plan.even_rows is not None and not plan.even_rows.any():
        plan = replace(plan, even_rows=None)
    visible = (~options["atten_mask"]).half()
    by_row = [visible.argmax(-1), shape[3] - 1 - visible.flip(-1).argmax(-1), visible.sum(-1, dtype=torch.float32)]
    first, last, count = torch.stack([each.long() for each in by_row]).cpu()
    row = torch.arange(shape[2], device="cpu")
    is_causal = shape[2] == shape[3] and (last == row).all() and (count == row - first + 1).all()
    if may_pack and is_causal and "pse" not in options and (ends := _document_ends(first, shape[0])):
        lengths = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}
        return Plan({"atten_mask": _triangle(visible.device), "sparse_mode": CAUSAL_TOP_LEFT, **lengths}, "TND")
    if count.all():
        del options["inner_precise"]
    before, after = (int((reach * (count > 0)).max().clamp(min=0)) for reach in (row - first, last - row))
    return replace(plan, options=options | {"pre_tockens": before, "next_tockens": after})


def _document_ends(first: Tensor, batch: int) -> list[int] | None:
    """From the first key of each causal row. None unless some sequence holds several documents."""
    starts = first == torch.arange(first.shape[2], device="cpu")
    if first.shape[1] > 1 or not (starts | (first == first.roll(1, 2))).all():
        return None
    flat = starts.expand(batch, -1, -1).flatten()
    ends: list[int] = [*flat.nonzero().flatten().tolist()[1:], len(flat)]
    return ends if batch < len(ends) <= MOST_DOCUMENTS else None


@cache
def _triangle(device: torch.device) -> Tensor:
    return torch.ones(TRIANGLE_SIDE, TRIANGLE_SIDE, dtype=torch.bool, device=device).triu(1)
