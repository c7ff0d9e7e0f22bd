"""Time to the first step (forward and backward) against each layer compiled by hand, each trial in a new process.

The clock starts once the imports are done and the model is built. Ours includes building and checking the fused
kernels. llama_1b at its full size is in bench_headline. On a CPU the models are their stand-ins, with as many layers as
the real ones, and the targets against a peer do not apply.
"""

import itertools
import tempfile
from pathlib import Path

from tests.benchmarks.compile_trial import HAND, Trial
from tests.benchmarks.harness import Comparison

# Batches are small, so that the trials fit on a card that is shared.
MODELS = {"vit": "workload.batch=32", "t5": "workload.batch=4", "moe": "workload.batch=1"}
REAL_DEPTHS = {"llama_1b": "num_hidden_layers=16", "vit": "num_hidden_layers=12", "t5": "num_layers=12"}
SMALLER_LLAMA = ["workload=llama_1b", "workload.batch=2", "workload.seq=2048"]


class Trials:
    def __init__(self, device, folder):
        self.device, self._folder, self._numbers = device, Path(folder), itertools.count()

    def run(self, side, cache, *overrides):
        folder = self._folder / str(next(self._numbers))
        trial = Trial(side, folder, self._folder / cache, [f"device={self.device}", *overrides])
        assert trial.result
        return trial


def against_hand(trials, model, size):
    for state in ("cold", "warm"):
        ours, hand = (
            trials.run(side, f"{model}_{cache}", f"workload={model}", size).first_step
            for side, cache in (("ours", "ours"), (HAND, "hand"))
        )
        yield Comparison(
            f"{model}, first step, {state}", ours, hand, HAND, target=None if trials.device == "cpu" else 1
        )


def growth_with_depth(trials):
    key = "workload.stand_in.config" if trials.device == "cpu" else "workload.config"
    few, many = (
        trials.run("ours", f"{layers}_layers", *SMALLER_LLAMA, f"{key}.num_hidden_layers={layers}").first_step
        for layers in (4, 32)
    )
    what = f"llama_1b, cold, 32 layers ({many:.3g} s) over 4 ({few:.3g} s)"
    yield Comparison(what, 100 * (many / few - 1), unit="% more", target=25)


def cost_of_tracing(trials):
    """Two compiles differ by more than the tracing costs, so the stage times that work directly."""
    facts = trials.run("ours", "traced", *SMALLER_LLAMA).case["compile"]
    tracing = facts["tracing_seconds"]
    share = 100 * tracing / (facts["first_step_seconds"] - tracing)
    yield Comparison("llama_1b, cold, timeline and structured trace", share, unit="% more", target=5)


def measure(device):
    deep = {model: f"workload.stand_in.config.{depth}" for model, depth in REAL_DEPTHS.items()}
    with tempfile.TemporaryDirectory() as folder:
        trials = Trials(device, folder)
        for model, size in (MODELS | deep if device == "cpu" else MODELS).items():
            yield from against_hand(trials, model, size)
        yield from growth_with_depth(trials)
        yield from cost_of_tracing(trials)
