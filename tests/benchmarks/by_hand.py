"""The programs of bench_interfaces.py: a user's job, and what an expert would write in place of each feature.

`python by_hand.py FUNCTION ARGUMENTS_AS_JSON`. Each function imports only what it needs, since imports are timed.
"""

import json
import sys
import time
from contextlib import nullcontext


def built(model_type, config, device, dtype):
    import torch
    import transformers

    with torch.device(device):
        config = transformers.AutoConfig.for_model(model_type, **config)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))


def import_model(model_type):
    import transformers

    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[model_type]]


def counted(step):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


def profiler(**options):
    import torch

    return torch.profiler.profile(record_shapes=True, profile_memory=True, with_flops=True, **options)


def timed(step):
    import torch
    from torch.utils.benchmark import Timer

    return Timer("step()", globals={"step": step}, num_threads=torch.get_num_threads()).blocked_autorange().median


def run(model_type, config, batch, seq):
    """A training step's time, FLOPs and profile."""
    import torch

    model, ids = built(model_type, config, "cpu", "float32"), torch.randint(100, (batch, seq))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    print(counted(step) / timed(step))
    with profiler() as profile:
        step()
    profile.export_chrome_trace("trace.json")
    print(profile.key_averages().table(sort_by="self_cpu_time_total"))


def flops(model_type, config, batch, seq, ours=False):
    import torch

    model = built(model_type, config, "meta", "bfloat16")
    ids = torch.zeros(batch, seq, dtype=torch.long, device="meta")
    if ours:
        from runner.stages.flops import count
    print((count if ours else counted)(lambda: model(ids, labels=ids).loss.backward()))


def predict(model_type, config, batch, seq):
    """A training step's FLOPs and peak memory. torch can estimate its time only with a GPU."""
    import torch
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    import_model(model_type)
    with FakeTensorMode():
        model, ids = built(model_type, config, "cpu", "bfloat16"), torch.zeros(batch, seq, dtype=torch.long)
        optimizer, tracker = torch.optim.AdamW(model.parameters()), MemTracker()

        def step():
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        print(counted(step))
        tracker.track_external(model, optimizer)
        with tracker:
            step()
    print(tracker.get_tracker_snapshot("peak"))


def suite(shapes):
    import torch

    for shape in shapes:
        x = torch.randn(shape)
        torch.testing.assert_close(scaled_sigmoid(x), torch.nn.functional.silu(x))
        print(timed(lambda x=x: torch.nn.functional.silu(x)) / timed(lambda x=x: scaled_sigmoid(x)))


def scaled_sigmoid(x):
    return x * x.sigmoid()


def compare(*folders):
    from scipy.stats import ttest_ind

    sides = []
    for folder in folders:
        with open(f"{folder}/result.json") as file:  # noqa: PTH123
            sides.append({case["name"]: case["seconds"]["samples"] for case in json.load(file)["cases"]})
    for name, samples in sides[0].items():
        print(name, ttest_ind(samples, sides[1][name], equal_var=False).pvalue)


def job(blocks, steps, how="bare"):
    """Trains a small ConvNeXt from a data loader."""
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix, self.norm = nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.LayerNorm(32)
            self.mlp = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))

        def forward(self, x):
            return x + self.mlp(self.norm(self.mix(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)

    body = nn.Sequential(*(Block() for _ in range(blocks)))
    model = nn.Sequential(nn.Conv2d(3, 32, 4, 4), body, nn.Flatten(), nn.Linear(32 * 8 * 8, 10))
    data = torch.utils.data.TensorDataset(torch.randn(4 * steps, 3, 32, 32), torch.randint(10, (4 * steps,)))
    optimizer, around, ends = torch.optim.AdamW(model.parameters(), fused=True), nullcontext(), []

    def step(images, labels):
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    if how in ("measure", "optimize"):
        from runner import api

        around = api.measure("out") if how == "measure" else nullcontext(api.optimize(model))
    elif how == "compile":
        for block in body:
            block.compile()
    elif how in ("profile", "record"):
        schedule = torch.profiler.schedule(wait=0, warmup=2, active=2 if how == "profile" else steps - 2, repeat=1)
        around = profiler(schedule=schedule, on_trace_ready=lambda done: done.export_chrome_trace("trace.json"))
    with around:
        for batch in torch.utils.data.DataLoader(data, 4):
            step(*batch)
            ends.append(time.perf_counter())
            if how in ("profile", "record"):
                around.step()
    if how == "profile":
        print(counted(lambda: step(*batch)) / (ends[-1] - ends[-2]))
        print(around.key_averages().table(sort_by="self_cpu_time_total"))


if __name__ == "__main__":
    sys.modules["torchao"] = None  # transformers would import it for nothing, which our commands do not.
    globals()[sys.argv[1]](*json.loads(sys.argv[2]))
