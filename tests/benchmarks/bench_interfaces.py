"""Each feature through each of its interfaces, on a small and a large input, as whole commands on the CPU.

FEATURES=run,flops chooses among them. On a busy machine, CPU_TIME=1 gives the CPU time of all processes.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path

import yaml

from tests.benchmarks.harness import Comparison

BY_HAND = str(Path(__file__).with_name("by_hand.py"))
API = "import sys; from runner import api; assert api.run(sys.argv[1:], 'out')['status'] == 'ok'"
TEST = """
from tests.benchmarks.by_hand import scaled_sigmoid

def test_silu(mfu_bench):
    mfu_bench("silu", candidate=scaled_sigmoid, shapes={})
"""
NARROW = {"hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3, "vocab_size": 1024}
UNIT = "CPU s" if os.environ.get("CPU_TIME") else "s"


def now():
    return time.perf_counter() if UNIT == "s" else sum(os.times()[2:4])


@dataclass
class Done:
    seconds: float
    folder: Path


class Commands:
    """Each runs in a new folder, with empty compile caches."""

    def __init__(self, scratch):
        self._folders = (scratch / str(number) for number in count())
        self.floor = cache(self._floor)

    def _floor(self, imports):
        """They are quickest with no garbage collection, and with no taking apart at the end."""
        program = f"import gc, os, sys; gc.disable(); sys.modules['torchao'] = None; {imports}; os._exit(0)"
        return min(self.python("-c", program).seconds for _ in range(2))

    def python(self, *arguments, files=()):
        folder = next(self._folders)
        for name, text in {"empty": "", **dict(files)}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        variables = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "XDG_CACHE_HOME": str(folder)}
        variables["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
        command, started = [sys.executable, *map(str, arguments)], now()
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return Done(now() - started, folder)

    def verb(self, *arguments, **options):
        return self.python("-m", "runner", *arguments, **options)

    def by_hand(self, function, *arguments):
        return self.python(BY_HAND, function, json.dumps(arguments))

    def command(self, settings):
        return self.verb(*typed(settings), "hydra.run.dir=out")

    def yaml(self, settings):
        content = {"defaults": [{key: settings[key]} for key in ("workload",) if key in settings]}
        for key, value in settings.items():
            *parents, name = key.split(".")
            node = content
            for parent in parents:
                node = node.setdefault(parent, {})
            node.update({} if key == "workload" else {name: value})
        files = {"conf/experiment/mine.yaml": yaml.safe_dump(content)}
        return self.verb("--config-dir=conf", "+experiment=mine", "hydra.run.dir=out", files=files)

    def each_way(self, settings):
        python = self.python("-c", API, *typed(settings))
        return {"command": self.command(settings), "YAML": self.yaml(settings), "Python": python}


def typed(settings):
    return [f"{key}={json.dumps(value) if isinstance(value, list) else value}" for key, value in settings.items()]


def rows(what, ways, peer=None, peer_name="", floor=None):
    for way, done in ways.items():
        yield Comparison(f"{what}, {way}", done.seconds, peer and peer.seconds, peer_name, UNIT, floor=floor)


def model(model_type, config, batch, seq):
    settings = {"workload": "hf", "workload.model_type": model_type, "workload.batch": batch, "workload.seq": seq}
    return settings | {f"workload.config.{key}": value for key, value in config.items()} | {"device": "cpu"}


def neox(layers):
    return "gpt_neox", NARROW | {"num_hidden_layers": layers}, 2, 48


def olmo(layers):
    return "olmo2", {"num_hidden_layers": layers}, 1, 2048


def eager_run(layers):
    return model(*neox(layers)) | {"dtype": "fp32", "pipeline": ["workload", "flops", "benchmark"]}


def prediction(layers):
    return model(*olmo(layers)) | {"soc": "910b2", "pipeline": ["workload", "flops", "predict"]}


def imports_of(do, model_type):
    return do.floor(f"import transformers.models.{model_type}.modeling_{model_type}")


def run(do):
    for layers in (3, 24):
        ways, peer = do.each_way(eager_run(layers) | {"workload.step": "train"}), do.by_hand("run", *neox(layers))
        yield from rows(f"run: GPT-NeoX, {layers} layers", ways, peer, "a script", imports_of(do, "gpt_neox"))


def flops(do):
    for layers in (4, 126):
        settings = model(*olmo(layers)) | {"workload.step": "backward", "pipeline": ["workload", "flops"]}
        ways = {"command": do.command(settings), "YAML": do.yaml(settings)}
        ways["Python"], peer = do.by_hand("flops", *olmo(layers), True), do.by_hand("flops", *olmo(layers))
        yield from rows(f"FLOPs: OLMo 2, {layers} layers", ways, peer, "FlopCounterMode", imports_of(do, "olmo2"))


def predict(do):
    for layers in (4, 24):
        ways, peer = do.each_way(prediction(layers) | {"workload.step": "train"}), do.by_hand("predict", *olmo(layers))
        yield from rows(f"predict: OLMo 2, {layers} layers", ways, peer, "MemTracker", imports_of(do, "olmo2"))


def plan(do):
    for layers, chips in ((16, 8), (128, 512)):
        settings = model(*olmo(layers)) | {"workload.step": "train", "soc": "910b2", "predict.chips": chips}
        done = do.verb("plan", *typed(settings))
        yield from rows(f"plan: OLMo 2, {layers} layers on {chips} chips", {"command": done})


def script(*job):
    return [BY_HAND, "job", json.dumps(job)]


def measure_job(do):
    for blocks, steps in ((3, 30), (48, 40)):
        ways = {
            "command": do.verb("measure", "--", *script(blocks, steps)),
            "YAML": do.yaml({"workload": "script", "workload.command": script(blocks, steps)}),
            "Python": do.by_hand("job", blocks, steps, "measure"),
        }
        peer, bare = (do.by_hand("job", blocks, steps, how) for how in ("profile", "bare"))
        yield from rows(f"measure: {steps} steps of {blocks} blocks", ways, peer, "torch.profiler", bare.seconds)


def trace(do):
    for blocks, steps in ((3, 5), (48, 22)):
        path = do.by_hand("job", blocks, steps, "record").folder / "trace.json"
        ways = do.each_way({"workload": "trace", "workload.path": str(path)})
        yield from rows(f"trace: {path.stat().st_size / 1e6:.0f} MB", ways)


def optimize(do):
    for blocks in (3, 48):
        ways = {"Python": do.by_hand("job", blocks, 20, "optimize")}
        ways["command, measured too"] = do.verb("measure", "custom_ops=fused", "--", *script(blocks, 20))
        peer = do.by_hand("job", blocks, 20, "compile")
        yield from rows(f"optimize: {blocks} blocks", ways, peer, "each block compiled", do.floor("import torch"))


def improve(do):
    for layers in (3, 12):
        first = do.command(eager_run(layers) | {"workload.step": "forward"}).folder / "out"
        yield from rows(f"improve: one fix, {layers} layers", {"command": do.verb("improve", first, "--trials=1")})


def sweep(do):
    settings = eager_run(3) | {"workload.step": "forward", "benchmark.warmup": 2, "benchmark.iters": 10}
    for points in (2, 12):
        lengths = f"range(16,{16 + points})"
        fixed = {key: value for key, value in settings.items() if key != "workload.seq"}
        ways = {"command": do.verb("-m", *typed(fixed), f"workload.seq={lengths}")}
        ways["YAML"] = do.yaml(fixed | {"hydra.mode": "MULTIRUN", "hydra.sweeper.params": {"workload.seq": lengths}})
        yield from rows(f"sweep: {points} points", ways)


def silu_suite(cases):
    return {
        "device": "cpu",
        "workload": "operators",
        "workload.ops": ["silu"],
        "workload.dtypes": ["fp32"],
        "workload.shapes": [[48 + rows, 320] for rows in range(cases)],
        "workload.candidates.silu": "tests.benchmarks.by_hand:scaled_sigmoid",
        "pipeline": ["workload", "flops", "benchmark"],
    }


def suite(do):
    for cases in (2, 20):
        settings = silu_suite(cases)
        ways, test = do.each_way(settings), {"test_silu.py": TEST.format(settings["workload.shapes"])}
        options = ("-p", "runner.pytest_plugin", "--mfu-dtypes=fp32", "--mfu-device=cpu")
        ways["pytest"] = do.python("-m", "pytest", *options, files=test)
        peer = do.by_hand("suite", settings["workload.shapes"])
        yield from rows(f"suite: {cases} cases", ways, peer, "blocked_autorange", do.floor("import torch"))


def results(do):
    """bench_results.py grows the number of runs, and this the number of cases in one."""
    quickly = {"benchmark.mode": "operator", "benchmark.warmup": 1, "benchmark.iters": 20}
    for cases in (10, 1000):
        runs = [do.command(silu_suite(cases) | quickly).folder / "out" for _ in range(2)]
        ours, peer = do.verb("compare", *runs), do.by_hand("compare", *map(str, runs))
        yield from rows(f"compare: {cases} cases", {"command": ours}, peer, "scipy's t-test")
        yield from rows(f"report: {cases} cases", {"command": do.verb("report", runs[0])})
        ours, peer = do.verb("archive", runs[0]), do.python("-m", "tarfile", "-c", "run.tar.gz", runs[1])
        yield from rows(f"archive: {cases} cases", {"command": ours}, peer, "tarfile")


FEATURES = {
    each.__name__.removesuffix("_job"): each
    for each in (run, flops, measure_job, trace, predict, plan, sweep, suite, results, optimize, improve)
}


def measure(device):
    with tempfile.TemporaryDirectory() as scratch:
        do = Commands(Path(scratch))
        for name in os.environ.get("FEATURES", ",".join(FEATURES)).split(","):
            yield from FEATURES[name](do)
