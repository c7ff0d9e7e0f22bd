"""One side of a compile benchmark, in a process of its own.

The process stops at each gate until the benchmark lets it go on. So two sides can import at once, and then work side
by side or in turns.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import psutil

from runner import api
from runner.pipeline import Stage
from runner.results.records import Compilation
from runner.stages.compile import CompileStage
from tests.benchmarks.harness import seconds_of

MODULE = "tests.benchmarks.compile_trial"
AT_A_GATE = "waiting at a gate\n"
HAND = "each layer by hand"
# The main job's settings. The check of the whole step is off, since the peer has none; that of the kernels is on.
OURS = ("custom_ops=fused", "compile.embeddings=false", "compile.check=false")
SIDES = {"ours": ("custom_ops,compile", OURS), HAND: ("hand", (f"+hand._target_={MODULE}:CompileByHand",))}


class Trial:
    """A forward and backward step. Trials with the same `caches` folder share every cache, and others none."""

    def __init__(self, side, folder, caches, overrides, times_steps=False):
        self._folder = folder
        stages, settings = SIDES[side]
        settings = [*settings, f"+gate._target_={MODULE}:Gate", "workload.step=backward", "workload.on_cpu=stand_in"]
        if times_steps:
            stages += ",steps,flops"
            settings.append(f"+steps._target_={MODULE}:StepsInTurns")
        variables = {name: str(caches / name) for name in ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")}
        self._process = subprocess.Popen(
            [sys.executable, "-m", MODULE, folder, f"pipeline=[workload,gate,{stages}]", *settings, *overrides],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def wait_at_gate(self):
        assert any(line.endswith(AT_A_GATE) for line in self._process.stdout), f"The trial in {self._folder} failed."

    def open_gate(self):
        print(file=self._process.stdin, flush=True)

    @cached_property
    def result(self):
        """Lets it run to its end."""
        self._process.communicate()
        assert self._process.returncode == 0, f"The trial in {self._folder} failed."
        result = json.loads((self._folder / "result.json").read_text())
        facts = result["cases"][0]["compile"]
        assert facts["compiled"], facts["reason"]
        return result

    @property
    def case(self):
        return self.result["cases"][0]

    @property
    def kernel_seconds(self):
        """Loading, building and checking the fused kernels."""
        return sum(stage["seconds"] for stage in self.result["stages"] if stage["name"] == "custom_ops")

    @property
    def first_step(self):
        return self.kernel_seconds + self.case["compile"]["first_step_seconds"]


def pass_gate():
    """False once the benchmark has no more turns to give."""
    with suppress(BrokenPipeError):
        print(AT_A_GATE, end="", flush=True)
    return bool(sys.stdin.readline())


@dataclass
class Gate(Stage):
    def run(self, run, folder):
        run.cases[0].facts["seconds_to_gate"] = time.time() - psutil.Process().create_time()
        pass_gate()


def compile_by_hand(instance, undo=None):
    """What an expert does: each layer, the final norm and the loss, with static shapes."""
    import torch

    from runner.workloads.blocks import blocks_of

    model = instance.module
    norm = getattr(model.base_model, "norm", None)
    for block in (*blocks_of(model), *([norm] if norm else [])):
        block.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)


@dataclass
class CompileByHand(Stage):
    """It gets the same head start as we do: imports, hashes and Dynamo's tables."""

    def warm_up(self):
        CompileStage().warm_up()

    def run(self, run, folder):
        import torch
        from torch._dynamo.utils import counters

        with run.importing("Dynamo"):
            torch.compile(lambda: None, backend="eager")()
        run.undo.set_environment("TORCHINDUCTOR_CACHE_DIR", f"{os.environ['XDG_CACHE_HOME']}/inductor")
        case, device = run.cases[0], run.device
        case.add_transform("compile", compile_by_hand)
        with case.open(device.torch_device, "candidate") as instance:
            device.synchronize()
            seconds = seconds_of(lambda: (instance.step(), device.synchronize()))
        # A peer that fell back to eager code would be no peer.
        reason = next(iter(counters["unimplemented"]), None)
        is_compiled = bool(counters["stats"]["unique_graphs"]) and not reason
        case.record.compile = Compilation(first_step_seconds=seconds, compiled=is_compiled, reason=reason)


@dataclass
class StepsInTurns(Stage):
    def run(self, run, folder):
        from tests.benchmarks.bench_kernels import sustained_seconds

        case, device, turns = run.cases[0], run.device, []
        with case.open(device.torch_device, "candidate") as instance:
            loss = float(instance.step())
            while pass_gate():
                with run.alone_on_device():
                    turns.append(sustained_seconds(instance.step, device, timed=1.5))
        case.facts |= {"turns": turns, "loss": loss}


if __name__ == "__main__":
    result = api.run(sys.argv[2:], sys.argv[1])
    sys.exit(None if result["status"] == "ok" else f"{result['error']}")
