"""Writes a script that reproduces a piece's difference from eager, and runs it."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from runner.accuracy.calls import check_piece
from runner.accuracy.samples import Sample, device_of
from runner.accuracy.tolerances import Tolerance
from runner.devices.precision import matmul_precision, set_matmul_precision
from runner.optimize.compile import keys
from runner.optimize.compile.options import CompileOptions
from runner.optimize.compile.timeline import Timeline
from runner.targets import load_module, load_target
from runner.torch_private import compiler as internals
from runner.torch_private import optional, options
from runner.undo import UndoLog

SCRIPT = '''"""Piece {index} differs from eager. Run this file to see it: it exits with 1 while the difference lasts."""

from math import inf, nan
from pathlib import Path

import torch
from torch import device, tensor

from runner.stages.compile.debugging import reproduce

{source}

if __name__ == "__main__":
    raise SystemExit(reproduce(Repro(), Path(__file__).with_name("inputs.pt"), **{setup!r}))
'''


def write_script(
    settings: CompileOptions, timeline: Timeline, folder: Path, index: int, graph: GraphModule, sample: Sample
) -> Path | None:
    with optional("scripts that reproduce a mismatch"):
        setup = {
            "files": sorted({*keys.override_files(), *keys.operator_files(keys.custom_operators(graph))}),
            "search_path": [str(Path(entry).absolute()) for entry in sys.path if keys.is_users(entry)],
            "backend": settings.backend,
            "mode": settings.mode,
            "tolerances": {name: asdict(tolerance) for name, tolerance in settings.tolerances.items()},
            "gradients": torch.is_grad_enabled(),
            "autocast": sample.autocast and str(sample.autocast),
            "matmul_precision": matmul_precision(device_of(sample.tensors().values()).type),
        }
        text = SCRIPT.format(index=index, source=internals.as_source(graph), setup=setup)
        script = folder / "mismatches" / f"{timeline.count:05}_piece_{index}" / "reproduce.py"
        script.parent.mkdir(parents=True)
        script.write_text(text, encoding="utf-8")
        torch.save(list(sample.copied().args), script.with_name("inputs.pt"))
        return script
    return None


def reproduce(piece: torch.nn.Module, inputs: Path, **setup: Any) -> int:
    """What a written script runs."""
    sys.path += setup["search_path"]
    for file in setup["files"]:
        load_module(file)
    set_matmul_precision(setup["matmul_precision"])
    backend = load_target(setup["backend"]) if ":" in setup["backend"] else setup["backend"]
    compiled = torch.compile(piece, backend=backend, mode=setup["mode"], dynamic=False)
    tolerances = {name: Tolerance(**fields) for name, fields in setup["tolerances"].items()}
    autocast = getattr(torch, setup["autocast"].removeprefix("torch.")) if setup["autocast"] else None
    with torch.set_grad_enabled(setup["gradients"]), UndoLog() as undo:
        options.write_where_present({"inductor.fallback_random": True, "inductor.force_disable_caches": True}, undo)
        check = check_piece(compiled, piece, Sample(torch.load(inputs), autocast=autocast), tolerances)
    print(check.reason if check.passed is False else "The piece agrees with eager.")
    return int(check.passed is False)
