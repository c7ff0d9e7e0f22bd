"""Checks a compiled piece against eager, and writes a script that reproduces a difference."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from runner.devices.dtypes import short_name
from runner.devices.precision import matmul_precision, set_matmul_precision, uses_tf32
from runner.errors import RunError
from runner.optimize.compile import keys
from runner.optimize.compile.timeline import Timeline
from runner.stages.compile import CompileStage, Tolerance
from runner.targets import load_module, load_target
from runner.tensors import tensors_in
from runner.torch_private import compiler as internals

SCRIPT = '''"""Piece {index} differs from eager. Run this file to see it: it exits with 1 while the difference lasts."""

from math import inf, nan
from pathlib import Path

import torch
import torch._inductor.config
from torch import device, tensor

from runner.optimize.compile.debugging import reproduce

{inductor_settings}

{module}

if __name__ == "__main__":
    raise SystemExit(reproduce(Repro(), Path(__file__).with_name("inputs.pt"), **{setup!r}))
'''


class CheckedPiece:
    def __init__(
        self, index: int, eager: GraphModule, compiled: Callable[..., Any], settings: CompileStage, timeline: Timeline
    ) -> None:
        self._index, self._eager, self._compiled = index, eager, compiled
        self._settings, self._timeline = settings, timeline
        self._chosen: Callable[..., Any] | None = None

    def __call__(self, *args: Any) -> Any:
        if self._chosen is None:
            with self._timeline.phase("check"):
                self._chosen = self._choose(args)
        return self._chosen(*args)

    def _choose(self, args: tuple[Any, ...]) -> Callable[..., Any]:
        difference = first_difference(self._eager.forward, self._compiled, args, self._settings.tolerances)
        if difference is None:
            return self._compiled
        script = self._write_script(args)
        relative = script.relative_to(self._timeline.folder).as_posix()
        self._timeline.instant("piece_mismatch", graph_index=self._index, difference=difference, script=relative)
        if self._settings.on_mismatch == "fail":
            raise RunError(
                f"Piece {self._index} differs from eager: {difference}. `python {script}` reproduces it, and "
                f"compile.eager_pieces=[{self._index}] or compile.on_mismatch=eager leaves it uncompiled."
            )
        self._timeline.instant("fallback", graph_index=self._index, reason=difference)
        return self._eager.forward

    def _write_script(self, args: tuple[Any, ...]) -> Path:
        folder = self._timeline.folder / "mismatches" / f"{len(self._timeline.lines):05}_piece_{self._index}"
        folder.mkdir(parents=True)
        torch.save(_copies(args), folder / "inputs.pt")
        device = _device_of(args).type
        setup = {
            "files": sorted({*keys.override_files(), *keys.operator_files(keys.custom_operators(self._eager))}),
            "search_path": [str(Path(entry).absolute()) for entry in sys.path if keys.is_users(entry)],
            "backend": self._settings.backend,
            "mode": self._settings.mode,
            "tolerances": {name: asdict(tolerance) for name, tolerance in self._settings.tolerances.items()},
            "gradients": torch.is_grad_enabled(),
            "autocast": str(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None,
            "matmul_precision": matmul_precision(device),
        }
        text = SCRIPT.format(
            index=self._index,
            inductor_settings=internals.inductor_config.codegen_config(),
            module=internals.NNModuleToString.convert(self._eager),
            setup=setup,
        )
        (folder / "reproduce.py").write_text(text, encoding="utf-8")
        return folder / "reproduce.py"


def reproduce(piece: torch.nn.Module, inputs: Path, **setup: Any) -> int:
    """What a written script runs."""
    sys.path += setup["search_path"]
    for file in setup["files"]:
        load_module(file)
    args = torch.load(inputs)
    set_matmul_precision(setup["matmul_precision"])
    backend = load_target(setup["backend"]) if ":" in setup["backend"] else setup["backend"]
    compiled = torch.compile(piece, backend=backend, mode=setup["mode"], dynamic=False)
    tolerances = {name: Tolerance(**fields) for name, fields in setup["tolerances"].items()}
    dtype = getattr(torch, setup["autocast"].removeprefix("torch.")) if setup["autocast"] else None
    with (
        torch.set_grad_enabled(setup["gradients"]),
        torch.autocast(_device_of(args).type, dtype, enabled=dtype is not None),
        internals.inductor_config.patch(fallback_random=True, force_disable_caches=True),
    ):
        difference = first_difference(piece, compiled, args, tolerances)
    print(difference or "The piece agrees with eager.")
    return int(difference is not None)


def first_difference(
    eager: Callable[..., Any], compiled: Callable[..., Any], args: Sequence[Any], tolerances: Mapping[str, Tolerance]
) -> str | None:
    expected, actual = _results(eager, args), _results(compiled, args)
    precision = coarsest_precision([*tensors_in(args), *expected.values()], _autocast_dtype(args))
    tolerance = tolerances[precision]
    for name, wanted in expected.items():
        if name not in actual or actual[name].shape != wanted.shape:
            return f"{name} is missing or has another shape"
        if not wanted.numel():
            continue
        got, wanted = (_as_real(tensor) for tensor in (actual[name], wanted))
        largest = float(wanted.nan_to_num(0.0, 0.0, 0.0).abs().max())
        is_exact = not (expected[name].is_floating_point() or expected[name].is_complex())
        allowed = 0.0 if is_exact else tolerance.atol + tolerance.rtol * largest
        if not torch.allclose(got, wanted, rtol=0.0, atol=allowed, equal_nan=True):
            error = float((got - wanted).abs().max())
            return f"{name} is off by up to {error:.3g}, where {precision} allows {allowed:.3g}"
    return None


def coarsest_precision(tensors: Sequence[torch.Tensor], autocast: torch.dtype | None) -> str:
    """The name of the tolerance that applies to work on these tensors."""
    present = {short_name(dtype) for dtype in (autocast, *(tensor.dtype for tensor in tensors))}
    if "fp32" in present and uses_tf32(_device_of(tensors).type):
        present.add("tf32")
    return next((name for name in ("bf16", "fp16", "tf32", "fp32", "fp64") if name in present), "fp32")


def _results(piece: Callable[..., Any], args: Sequence[Any]) -> dict[str, torch.Tensor]:
    """Outputs, inputs as the piece left them, and gradients. The step around this call notices nothing."""
    leaves = _copies(args)
    device = _device_of(args)
    with (
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.set_grad_enabled(torch.is_grad_enabled()),
        # Activation checkpointing counts the tensors that are saved inside it.
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
    ):
        # A leaf may not be changed in place; its copy may.
        inputs = [_copy(item) if isinstance(item, torch.Tensor) else item for item in leaves]
        outputs = tensors_in(piece(*inputs))
        found = {f"output {position}": output for position, output in enumerate(outputs)}
        found |= {f"input {position}": item for position, item in enumerate(inputs) if isinstance(item, torch.Tensor)}
        if tracked := [output for output in outputs if output.requires_grad]:
            generator = torch.Generator().manual_seed(0)
            torch.autograd.backward(tracked, [torch.randn(out.shape, generator=generator).to(out) for out in tracked])
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
            found[f"the gradient of input {position}"] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    return {name: tensor.detach() for name, tensor in found.items()}


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, which compiled code relies on."""
    overlaps = any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if overlaps:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _copies(args: Sequence[Any]) -> list[Any]:
    return [
        _copy(item.detach()).requires_grad_(item.requires_grad) if isinstance(item, torch.Tensor) else item
        for item in args
    ]


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.cpu()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def _device_of(args: Sequence[Any]) -> torch.device:
    return next((tensor.device for tensor in tensors_in(args) if tensor.device.type != "cpu"), torch.device("cpu"))


def _autocast_dtype(args: Sequence[Any]) -> torch.dtype | None:
    device = _device_of(args).type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
