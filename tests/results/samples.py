"""Stored runs with round figures, on a made-up chip, so that a test can work its expected values out by hand."""

import json
from itertools import product
from statistics import fmean, median

from runner.analysis.answers import derive
from runner.results.result import result_from_json, result_to_json
from runner.results.store import as_json

PEAK, CEILING, BANDWIDTH = 1e15, 8e14, 4e12
CHIP = {
    "name": "chip1",
    "kind": "cuda",
    "peak": {"bf16": {"value": PEAK, "source": "made up"}, "fp32": {"value": PEAK / 16, "source": "made up"}},
    "memory": {"value": 8e10, "source": "made up"},
    "bandwidth": {"value": BANDWIDTH, "source": "made up"},
}
ATTENTION = "aten::scaled_dot_product_attention"


def timing(*medians, mode="operator"):
    """One process for each median, with samples 0.5% to either side of it."""
    repeats = [{"median": median, "samples": [median * 0.995, median, median * 1.005]} for median in medians]
    samples = [sample for process in repeats for sample in process["samples"]]
    return {"median": sorted(medians)[len(medians) // 2], "samples": samples, "repeats": repeats, "mode": mode}


def five(seconds):
    return timing(*(seconds * step for step in (1, 1.004, 0.996, 1.002, 0.998)))


def case(name="model", seconds=None, work=None, **facts):
    work = {"kind": "hf", "model": name, "step": "train", "dtype": "bf16", "batch": 4, **(work or {})}
    known = {"name": name, "status": "ok", "reason": None, "role": "measured", "work": work}
    return {**known, "tokens": None, "flops": None, "seconds": seconds, **facts}


def operator(op, size, seconds, dtype="bf16", **facts):
    work = {"kind": "operator", "op": op, "step": "forward", "dtype": dtype, "shape": [size]}
    return {**case(f"{op} {dtype} {size}", seconds, **facts), "work": work}


def count(**changes):
    """100 TFLOP, a fifth of it attention."""
    return {
        "model": 10**14,
        "hardware": 10**14,
        "uncounted": [],
        "by_dtype": {"bf16": 10**14},
        "hardware_by_dtype": {"bf16": 10**14},
        "by_module": {
            f"Net.layers.{n}.{part}": flops for n in (0, 1) for part, flops in (("mlp", 4e13), ("attn", 1e13))
        },
        "by_operator": {
            "aten::mm": {"calls": 8, "flops": 8 * 10**13, "bytes": 8 * 10**10},
            ATTENTION: {"calls": 2, "flops": 2 * 10**13, "bytes": 10**10},
            "aten::add": {"calls": 4, "flops": 0, "bytes": 10**11},
        },
        "bytes": 19 * 10**10,
        "unavoidable_bytes": 10**10,
        "notes": [],
        **changes,
    }


def profiled_case(name="model", matmul=0.110, attention=0.080, other=0.050, idle=0.010, **facts):
    """By default a step of 250 ms: MFU 0.4, and half the ceiling."""
    split = {"matmul": matmul, "attention": attention, "other": other, "communication": 0, "idle": idle}
    operators = [
        {"name": "aten.mm", "calls": 8, "seconds": matmul, "flops": 8 * 10**13, "bytes": 8 * 10**10},
        {"name": "aten.sdpa", "calls": 2, "seconds": attention, "flops": None},
        {"name": "aten.add", "calls": 4, "seconds": other, "flops": 0},
    ]
    kinds = zip(("gemm", "flash", "add_kernel"), split, strict=False)
    kernels = [{"name": kernel, "calls": 2, "seconds": split[kind], "kind": kind} for kernel, kind in kinds]
    defaults = {"seconds": five(sum(split.values())), "flops": count(), "tokens": 1000, "peak_memory": 2**34}
    profile = {"split": split, "operators": operators, "kernels": kernels}
    return case(name, **{**defaults, "ceiling": {"flops": CEILING}, "profile": profile, **facts})


def job(seconds, flops=None, **facts):
    """A script's case, from each step's seconds and FLOPs."""
    flops = flops or [10**14] * len(seconds)
    steps = [{"seconds": time, "flops": work} for time, work in zip(seconds, flops, strict=True)]
    timed = {**timing(median(seconds)), "mean": fmean(seconds), "count": len(seconds)}
    mean = {"bf16": sum(flops) // len(flops)}
    counted = count(model=mean["bf16"], hardware=mean["bf16"], by_dtype=mean, hardware_by_dtype=mean)
    return case("train.py", timed, **{"steps": steps, "flops": counted, **facts})


def ranks(number, slow):
    """Steps of 250 ms. The slow rank's matmuls take 200 ms, and the others' 100 ms."""
    matmuls = [0.2 if rank == slow else 0.1 for rank in range(number)]
    splits = ({"matmul": matmul, "idle": 0.01, "communication": 0.24 - matmul} for matmul in matmuls)
    return [{"rank": rank, "seconds": 0.25, "split": split} for rank, split in enumerate(splits)]


def attributed_case(**facts):
    """With its time by module and its memory at the peak."""
    memory = {"weights": 2**32, "optimizer": 2**33, "activations": 2**32}
    picture = {"parts": memory, "activations": {"layers.*.mlp": 3 * 2**30, "lm_head": 2**30}, "phase": "backward"}
    built = profiled_case(**{"memory": picture, **facts})
    built["profile"]["modules"] = {
        "layers.*.mlp": {"seconds": 0.15, "flops": 6 * 10**13, "by_phase": {"forward": 0.05, "backward": 0.1}},
        "(optimizer)": {"seconds": 0.075, "by_phase": {"optimizer": 0.075}},
    }
    return built


def write_history(folder, *cases, **fields):
    """One commit a day for each case. They were measured in the reverse order."""
    for day, each in enumerate(cases, 1):
        dates = {"committed": f"2026-03-{day:02}T10:00:00+08:00", "started": f"2026-04-{31 - day:02}T10:00:00+00:00"}
        write_run(folder / f"run{99 - day}", each, git={"commit": f"{day:02}" * 20, "dirty": False}, **dates, **fields)
    return folder


def compiled(**changes):
    known = {"strategy": "whole", "compiled": True, "cache": "shared", "first_step_seconds": 12.0, "graphs": 1}
    return {**known, "breaks": [], "cache_hits": 1, "cache_misses": 0, "fallbacks": [], **changes}


def record(*cases, kind="accelerator", **fields):
    stages = [
        {"name": name, "status": "ok", "seconds": 1.0, "folder": f"{number}_{name}", "facts": {}}
        for number, name in enumerate(("workload", "compile", "benchmark"), 1)
    ]
    data = {
        "format": 1,
        "status": "ok",
        "error": None,
        "overrides": [],
        "config": {"seed": 0},
        "versions": {"torch": "2.13.0"},
        "device": {"kind": kind, "name": "Chip One", "count": 1},
        "dtype": {"name": "bf16", "math": "bf16"},
        "soc": {"name": "chip1", "present": kind != "cpu"},
        "presets": {"asked": CHIP, "detected": None if kind == "cpu" else CHIP},
        "stages": stages,
        "teardown": {"clean": True, "leaks": [], "imports": []},
        "findings": None,
        "cases": list(cases),
        **fields,
    }
    derive(typed := result_from_json(as_json(data)))
    return typed


def result(*cases, **fields):
    """As JSON data. It has no findings yet, so it gets them when it is read."""
    return result_to_json(record(*cases, **fields))


def write_run(folder, *cases, code=None, **fields):
    folder.mkdir(parents=True)
    (folder / "result.json").write_text(json.dumps(result(*cases, **fields)))
    if code:
        event = {"event": "compiler_compile", "case": cases[0]["name"], "graph_index": 0}
        lines = [
            {**event, "phase": "before", "time": 100.0},
            {**event, "event": "graph_break", "phase": "instant", "time": 101.0},
            {**event, "phase": "after", "time": 104.0, "files": ["events/1/inductor_output.py"]},
        ]
        (folder / "2_compile/events/1").mkdir(parents=True)
        (folder / "2_compile/events/1/inductor_output.py").write_text(code)
        (folder / "2_compile/timeline.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def write_sweep(folder, axes, cases_of, **fields):
    """`cases_of` gets a point's value on each axis, in order."""
    points = []
    for index, values in enumerate(product(*axes.values())):
        swept = dict(zip(axes, values, strict=True))
        overrides = [f"{key}={value}" for key, value in swept.items()]
        write_run(folder / str(index), *cases_of(*values), **{"overrides": overrides, "config": swept, **fields})
        points.append({"folder": str(index), "swept": swept, "status": "ok", "error": None})
    (folder / "sweep.json").write_text(json.dumps({"format": 1, "axes": axes}))
    (folder / "summary.json").write_text(json.dumps({"format": 1, "axes": axes, "points": points}))
    return folder
