"""No run may beat the roofline bound: each preset's bound as a share of its fastest step, on a chip with a preset."""

import tempfile
from dataclasses import dataclass

from runner import api
from runner.devices.lock import timing_lock
from runner.pipeline import Stage
from tests.benchmarks.harness import Comparison, seconds_of

PRESETS = ("llama_1b", "moe", "vit", "t5", "tiny", "qwen_1_5b", "llama_8b")
ONE_TOKEN = "workload.step=decode workload.batch=1 workload.seq=512"
ONE_LAYER = "workload=llama_1b workload.config.num_hidden_layers=1 workload.batch=1"
EAGER = [
    *(f"workload={name} workload.step=backward" for name in PRESETS),
    *(f"workload={name} {ONE_TOKEN}" for name in PRESETS if name != "vit"),
    "workload=llama_1b workload.step=train workload.batch=1 workload.seq=16",
    *(f"{ONE_LAYER} workload.step=forward dtype={dtype}" for dtype in ("amp_bf16", "tf32", "fp32")),
    *(f"workload={name} workload.step=forward" for name in PRESETS),
]
FUSED = [
    f"workload=llama_1b {ONE_TOKEN}",
    *(f"workload={name} workload.step=forward workload.batch=2" for name in PRESETS),
]
KEPT = []


@dataclass
class Keep(Stage):
    """Recipes hold no tensors, so all can be counted first and the device taken once."""

    def run(self, run, folder):
        KEPT.append((run, run.cases[0]))


@dataclass
class Fastest(Stage):
    def run(self, run, folder):
        with run.cases[0].open(run.device.torch_device, "candidate") as instance:
            instance.step()
            with run.alone_on_device():
                return {"seconds": fastest_step(instance, run.device)}


def result_of(device, point, *overrides):
    with tempfile.TemporaryDirectory() as folder:
        result = api.run([f"device={device}", *point.split(), *overrides], f"{folder}/run")
    assert result["status"] == "ok", result["error"]
    return result


def fastest_step(instance, device, replays=False):
    step = device.capture_graph(instance.step) if replays else instance.step
    device.synchronize()
    return min(seconds_of(lambda: (step(), device.synchronize())) for _ in range(2))


def fastest_eager_step(run, case):
    import torch

    from runner.stages.flops import count

    torch.set_float32_matmul_precision(run.settings.dtype.matmul_precision)
    with case.open(run.device.torch_device, "reference") as instance:
        assert count(instance.step).model == case.record.flops.model, "The device and meta disagree."
        # Eager decoding waits on Python unless it is replayed as a graph, and would come nowhere near the bound.
        return fastest_step(instance, run.device, replays=instance.kind == "decode" and "llama" in case.name)


def share(what, bound, seconds):
    what = f"{what.replace('workload.', '').replace('workload=', '')}: {bound['limit']} bound / {seconds * 1e3:.2f} ms"
    return Comparison(what, bound["min_seconds"] / seconds, unit="", target=1)


def eager(device, points=EAGER):
    keep = f"+keep._target_={__name__}.Keep", "pipeline=[workload,flops,keep]", "flops.where=meta"
    KEPT.clear()
    bounds = [result_of(device, point, *keep)["cases"][0]["bound"] for point in points]
    with timing_lock(KEPT[0][0].device.identity, print):
        for point, bound, (run, case) in zip(points, bounds, KEPT, strict=True):
            yield share(point, bound, fastest_eager_step(run, case))
            run.device.empty_cache()


def fused(device, points=FUSED):
    fastest = f"+fastest._target_={__name__}.Fastest", "pipeline=[inductor,workload,custom_ops,flops,compile,fastest]"
    for point in points:
        result = result_of(device, point, *fastest)
        case = result["cases"][0]
        form = "compiled" if case["compile"]["compiled"] else "left eager"
        yield share(f"{point}, {form}", case["bound"], result["stages"][-1]["facts"]["seconds"])


def measure(device):
    if result_of(device, "workload=tiny", "pipeline=[workload,flops]")["presets"]["detected"]:
        yield from eager(device)
        yield from fused(device)
    else:
        print("The bound needs a chip that has a preset.")
