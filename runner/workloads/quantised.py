"""Which weights of a model are quantised. On meta they are only marked, so that any format can be counted."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import torch
from torch import nn

from runner.errors import ImpossibleError
from runner.formats import GROUPS, WeightFormat
from runner.results.records import Quantisation
from runner.tensors import mark_stored
from runner.workloads.recipe import BuildOptions

Convert = Callable[[nn.Module, str, WeightFormat, bool], None]
"""Quantises one weight of a module in place. The flag says that its matrices are stored as (inputs, outputs)."""

# A wrong choice of experts costs more than these few bytes save, so no checkpoint quantises them.
ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")
# The integer matmuls of every device take these multiples.
ROW_MULTIPLE, ROWS_MULTIPLE = GROUPS[-1], 8
USUAL_STD = 0.02


@dataclass(frozen=True)
class Matrix:
    """A weight that a matmul reads, or a stack of experts' weights."""

    path: str
    owner: nn.Module
    name: str
    is_transposed: bool

    @property
    def weight(self) -> nn.Parameter:
        return self.owner.get_parameter(self.name)

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs."""
        first, second = self.weight.shape[-2:]
        return (second, first) if self.is_transposed else (first, second)


def require_inference(what: str, step: str, options: BuildOptions, way_out: str) -> None:
    if step in ("backward", "train"):
        raise ImpossibleError(f"{what} has no gradients. Use workload.step=decode or forward, or {way_out}.")
    if options.layout:
        raise ImpossibleError(f"{what} runs on one device only. Leave distributed.strategy out, or use {way_out}.")


def quantise_weights(model: nn.Module, stored: WeightFormat, device: str, convert: Convert | None) -> Quantisation:
    """Weights that the model's build left on meta are drawn here, so that only one is ever unquantised."""
    matrices = list(_matrices(model))
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    # A head that is tied to the embedding table would become a second copy of it.
    is_chosen = [uses[id(each.weight)] == 1 and _takes(each, stored) for each in matrices]
    chosen = [each for each, wanted in zip(matrices, is_chosen, strict=True) if wanted]
    if not chosen:
        layer = "stack of experts" if stored.only_experts else "linear layer"
        raise ImpossibleError(
            f"No weight of this model can be {stored.name}: it has no {layer} whose inputs are a multiple of "
            f"{ROW_MULTIPLE}, and whose outputs are one of {ROWS_MULTIPLE}. Run it unquantised."
        )
    weights = bits = 0.0
    for each in chosen:
        own, timed = (form.for_rows(each.shape[1]) for form in (stored, stored.nearest))
        if each.weight.dim() == 3:
            # We have no integer matmul for stacked experts.
            timed = replace(timed, math=None)
            own = timed if stored is stored.nearest else own
        weights, bits = weights + each.weight.numel(), bits + each.weight.numel() * own.bits
        if device == "meta":
            mark_stored(each.weight, own)
        else:
            assert convert
            _draw(each.weight, device)
            convert(each.owner, each.name, timed, each.is_transposed)
    for weight in model.parameters() if device != "meta" else ():
        _draw(weight, device)
    left = (
        re.sub(r"\.\d+\.", ".*.", each.path) for each, wanted in zip(matrices, is_chosen, strict=True) if not wanted
    )
    return Quantisation(stored.name, stored.nearest.name, bits / weights, len(chosen), list(dict.fromkeys(left)))


def _draw(weight: nn.Parameter, device: str) -> None:
    if weight.is_meta:
        drawn = torch.empty_like(weight, device=device).normal_(std=USUAL_STD)
        torch.utils.swap_tensors(weight, nn.Parameter(drawn))


def _matrices(model: nn.Module) -> Iterator[Matrix]:
    for path, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        is_plain = type(module).forward is nn.Linear.forward and "forward" not in vars(module)
        # transformers' Conv1D is the linear layer of GPT-2.
        if (is_plain or type(module).__name__ == "Conv1D") and type(own.get("weight")) is nn.Parameter:
            yield Matrix(path, module, "weight", not is_plain)
        elif "Experts" in type(module).__name__:
            is_transposed = getattr(module, "is_transposed", type(module).__name__.startswith("Llama4"))
            yield from (Matrix(path, module, name, is_transposed) for name, each in own.items() if each.dim() == 3)


def _takes(matrix: Matrix, stored: WeightFormat) -> bool:
    outputs, inputs = matrix.shape
    if inputs % ROW_MULTIPLE or outputs % ROWS_MULTIPLE or matrix.weight.dtype == torch.float64:
        return False
    if ROUTER.search(matrix.path) or (stored.only_experts and matrix.weight.dim() < 3):
        return False
    return not any(_names(pattern, matrix.path) for pattern in stored.left)


def _names(pattern: str, path: str) -> bool:
    """A pattern is whole parts of a path with `*` for any, or after `re:` a regular expression."""
    if pattern.startswith("re:"):
        return bool(re.match(pattern.removeprefix("re:"), path))
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")
