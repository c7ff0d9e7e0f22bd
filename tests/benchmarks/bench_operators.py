"""What a suite of over 200 cases costs beside a loop over the usual timer, and how well two runs agree.

The peer takes minutes. With PEER_STRIDE=N it runs every Nth case, and its time is scaled to the whole suite.
With COMPILED=1 both sides time the compiled operator against eager, from empty caches. COMPILED=warm then does that
again, from the caches that the first runs left. Without COMPILED, both time eager against eager.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.harness import Comparison, seconds_of

OPERATORS = """abs add addcmul clamp cos div erf exp gelu lerp log maximum mul relu rsqrt sigmoid silu silu_and_mul tanh
where amax argmax cross_entropy cumsum log_softmax logsumexp mean softmax sum var batch_norm fused_add_rms_norm
group_norm layer_norm rms_norm addmm bmm linear mm mv conv1d conv2d causal_attention scaled_dot_product_attention
embedding gather index_select masked_fill scatter_add cat pad stack tile""".split()  # noqa: SIM905
STRIDE = int(os.environ.get("PEER_STRIDE", 1))
COMPILED = os.environ.get("COMPILED")


def overrides(device):
    # A CPU has no large shapes, so two dtypes bring it past 200 cases.
    dtypes = "fp32,fp64" if device == "cpu" else "bf16"
    pipeline = f"workload,flops,{'compile,' * bool(COMPILED)}benchmark"
    suite = ["workload=operators", f"workload.ops=[{','.join(OPERATORS)}]", f"workload.dtypes=[{dtypes}]"]
    return [f"device={device}", *suite, f"pipeline=[{pipeline}]"]


def our_command(device):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "runner", *overrides(device), f"hydra.run.dir={folder}"]
        seconds = seconds_of(lambda: subprocess.run(command, stdout=subprocess.DEVNULL))
        result = json.loads(Path(folder, "result.json").read_text())
    assert len(result["cases"]) >= 200, result["error"]
    return seconds, result


def peer_command(device, works):
    """The seconds of a whole loop at FlagGems' settings, and of the timer alone at its defaults."""
    started = time.perf_counter()
    command = [sys.executable, "-m", __name__, device]
    done = subprocess.run(command, input=json.dumps(works[::STRIDE]), check=True, stdout=subprocess.PIPE, text=True)
    spent, scale = json.loads(done.stdout.splitlines()[-1]), len(works) / len(works[::STRIDE])
    start_up = time.perf_counter() - started - spent["loop"] - spent["defaults"]
    return start_up + scale * spent["loop"], scale * spent["defaults"]


def peer_loop(device, works):
    import torch

    from runner.pipeline import UndoLog
    from runner.workloads.operators.catalogue import BUILT_IN
    from runner.workloads.operators.declaration import TORCH_DTYPES
    from runner.workloads.operators.recipe import OperatorRecipe, Precision

    if device == "cuda":
        from triton.testing import do_bench as at_defaults

        def as_flag_gems(call):
            return at_defaults(call, warmup=1000, rep=100, return_mode="median")
    else:
        from torch.utils.benchmark import Timer

        def at_defaults(call):
            return Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads()).blocked_autorange()

        as_flag_gems = at_defaults

    def calls_of(work):
        operator = next(operator for operator in BUILT_IN if operator.name == work["op"])
        precision = Precision(work["dtype"], getattr(torch, TORCH_DTYPES[work["dtype"]]))
        case = OperatorRecipe(operator, work["shape"], precision).build(device, UndoLog())
        if COMPILED:
            torch.compiler.reset()
        functions = case.module, torch.compile(case.module, dynamic=False) if COMPILED else case.module
        return [lambda function=function: function(*case.args, **case.kwargs) for function in functions]

    spent = {"loop": 0.0, "defaults": 0.0}
    for position, work in enumerate([works[0], *works]):
        started = time.perf_counter()
        calls = calls_of(work)
        for call in calls:
            as_flag_gems(call) if position else call()
        # The first pass only starts the device and the compiler, which must not be scaled up.
        if position:
            spent["loop"] += time.perf_counter() - started
        if position and not COMPILED:
            spent["defaults"] += seconds_of(lambda calls=calls: [at_defaults(call) for call in calls])
    return spent


def described(cases):
    return f"{len(cases)} cases" + f" (peer scaled from 1 in {STRIDE})" * (STRIDE > 1)


def measure(device):
    name = "do_bench" if device == "cuda" else "blocked_autorange"
    with tempfile.TemporaryDirectory() as caches:
        peers = {"TORCHINDUCTOR_CACHE_DIR": f"{caches}/peer", "TRITON_CACHE_DIR": f"{caches}/peer/triton"}
        os.environ.update(XDG_CACHE_HOME=caches, **peers)
        yield from (compiled if COMPILED else uncompiled)(device, name, lambda most: most if device == "cuda" else None)


def compiled(device, name, on_gpu):
    for state, target in [("cold", on_gpu(3)), ("warm", None)][: 2 if COMPILED == "warm" else 1]:
        ours, result = our_command(device)
        cases = result["cases"]
        for stage in result["stages"]:
            yield Comparison(f"  our {stage['name']} stage, {state}", stage["seconds"])
        if ahead := result["stages"][2]["facts"].get("compiled_ahead"):
            yield Comparison(f"  of the compile stage, in {ahead['processes']} processes", ahead["seconds"])
        failed = [case["name"] for case in cases if case["status"] != "ok"]
        yield Comparison(f"  cases that were not timed {' '.join(failed[:3])}", len(failed), unit="", target=0)
        peer = peer_command(device, [case["work"] for case in cases])[0]
        yield Comparison(f"whole command, {state}, {described(cases)}", ours, peer, f"{name} loop", target=target)


def uncompiled(device, name, on_gpu):
    (first_seconds, first), (second_seconds, second) = our_command(device), our_command(device)
    first, second = first["cases"], second["cases"]
    assert all(case["status"] == "ok" for case in first + second)
    ratios = [a["seconds"]["median"] / b["seconds"]["median"] for a, b in zip(first, second, strict=True)]
    apart = 100 * sum(max(ratio, 1 / ratio) > 1.03 for ratio in ratios) / len(ratios)
    yield Comparison("cases on which two runs differ by over 3%", apart, unit="%", target=on_gpu(5))
    loop, defaults = peer_command(device, [case["work"] for case in first])
    timing = sum(case["seconds"]["spent"] for case in first + second) / 2
    yield Comparison(f"timing, {described(first)}", timing, defaults, name, target=on_gpu(10))
    whole = (first_seconds + second_seconds) / 2
    yield Comparison(f"whole command, {described(first)}", whole, loop, f"{name} loop", target=on_gpu(5))


if __name__ == "__main__":
    print(json.dumps(peer_loop(sys.argv[1], json.load(sys.stdin))))
