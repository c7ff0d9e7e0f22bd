"""How long a prediction and a plan take as whole commands, and what the stage adds to a measured run."""

import json
import resource
import tempfile
from pathlib import Path
from statistics import median

from tests.benchmarks.bench_command import timed
from tests.benchmarks.harness import Comparison

LLAMA_70B = ("workload=llama_70b", "dtype=mixed_bf16", "soc=910b2")
ROUNDS = 3


def cpu_seconds(*arguments):
    """Of the command and all its processes, so that other work on the machine counts little."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    timed("-m", "runner", *arguments)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(device):
    with tempfile.TemporaryDirectory() as name:

        def run(*settings):
            folder = Path(tempfile.mkdtemp(dir=name))
            return cpu_seconds(*settings, f"hydra.run.dir={folder}"), json.loads((folder / "result.json").read_text())

        sharded = (*LLAMA_70B, "device=cpu", "predict.chips=64", "pipeline=[workload,flops,predict]")
        for what, more in (("eager", ()), ("compiled and fused", ("predict.compiled=true", "predict.fused=true"))):
            seconds = median(run(*sharded, *more)[0] for _ in range(ROUNDS))
            yield Comparison(f"CPU time of a 70B prediction, {what}", seconds, target=5)
        search = ("plan", *LLAMA_70B, "predict.chips=1024", "--global-batch", 2048, "-o", Path(name) / "plan")
        yield Comparison("CPU time of a 70B plan for 1,024 chips", cpu_seconds(*search), target=30)
        if device == "cpu":
            return  # A CPU has no preset, so the stage has nothing to do in a run that measures one.
        _, result = run("+experiment=mfu_910b", f"device={device}", "soc=auto")
        stage = result["stages"][-1]["seconds"]
        yield Comparison(
            "the stage adds to the main job", 100 * stage / (result["seconds"] - stage), unit="%", target=5
        )
