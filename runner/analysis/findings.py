"""What in a run is most worth acting on. Each rule weighs its finding by the share of the step at stake."""

from collections.abc import Iterator

from runner import units
from runner.analysis.attention import has_dense_mask
from runner.analysis.facts import applied_settings, attention_flops, flops_by_module, graph_breaks, time_shares
from runner.analysis.memory import has_no_room_to_grow
from runner.analysis.significance import processes_of, scatter
from runner.report.blocks import Finding, some
from runner.report.headline import is_suite
from runner.results.fields import Json, field
from runner.results.reader import StoredRun

SHOWN = 3
# Findings of these weights put the figures in doubt, so they come before any about speed.
BROKEN, MISLEADING = 3.0, 2.0
LEAST_SHARE = 0.03
NOISY = 0.05


def run_findings(run: StoredRun) -> list[Finding]:
    result = run.result
    cases = [case for case in result["cases"] if case["status"] == "ok"]
    findings = [*_of_the_run(result), *_doubts(cases), *_of_timing(cases)]
    if is_suite(result):
        findings += _of_a_suite(cases)
    else:
        for case in cases:
            rules = (
                *_of_the_profile(run, case),
                *_of_compiling(case),
                *_of_the_count(result, case),
                *_of_the_bound(result, case),
            )
            prefix = "Stand-in: " if case["role"] == "stand_in" else ""
            findings += (Finding(prefix + rule.headline, rule.advice, rule.weight) for rule in rules)
    return sorted(findings, key=lambda finding: -finding.weight)[:SHOWN]


def _of_the_run(result: Json) -> Iterator[Finding]:
    message = field(result, "error", "message") or ""
    failed = [case for case in result["cases"] if case["status"] == "failed"]
    if result["status"] != "ok" and not any(str(case.get("reason")) in message for case in failed):
        stage = field(result, "error", "stage")
        headline = f"The run ended as {result['status']}" + (f" in stage {stage}" if stage else "")
        yield Finding(headline, units.clipped(message, 300) or "See runner.log.", BROKEN + 1)
    if failed:
        advice = units.clipped(f"{failed[0]['name']}: {failed[0].get('reason')}", 300)
        yield Finding(f"{units.plural(len(failed), 'case')} of {len(result['cases']):,} failed", advice, BROKEN)
    if leaks := field(result, "teardown", "leaks"):
        yield Finding(f"Teardown left {units.plural(len(leaks), 'leak')}", some(leaks), MISLEADING)
    if any(case["role"] == "stand_in" for case in result["cases"]):
        advice = "The times here are a small stand-in's. Run on an accelerator to measure the full-size model."
        yield Finding("The full-size model was not measured", advice, 1)
    unused = [entry for entry in applied_settings(result) if entry.get("took_effect") is False]
    if keys := [entry["key"] for entry in unused if entry.get("why") == "user"]:
        yield Finding(f"{units.plural(len(keys), 'setting')} of yours had no effect on this device", some(keys), 0.5)


def _doubts(cases: list[Json]) -> Iterator[Finding]:
    if on_cpu := sorted({name for case in cases for name in case.get("cpu_fallbacks") or []}):
        advice = f"The copies to and fro spoil the time. Replace or swap {some(on_cpu)}."
        yield Finding(f"{units.plural(len(on_cpu), 'operator')} fell back to the CPU", advice, MISLEADING + 0.5)
    if uncounted := sorted({entry["op"] for case in cases for entry in field(case, "flops", "uncounted") or []}):
        headline = f"The FLOPs of {units.plural(len(uncounted), 'operator')} are not counted"
        yield Finding(headline, f"The MFU is a lower bound. Give a formula for {some(uncounted)}.", MISLEADING)
    if eager := [case for case in cases if field(case, "compile", "compiled") is False and not case.get("candidate")]:
        headline = f"{some([case['name'] for case in eager])}: the timed code is not compiled"
        yield Finding(headline, field(eager[0], "compile", "reason") or "See the compile timeline.", MISLEADING)
    if pieces := [piece for case in cases for piece in field(case, "compile", "fallbacks") or []]:
        yield Finding(f"{units.plural(len(pieces), 'piece')} of the graph ran eagerly", some(pieces), 0.4)
    if others := max((field(case, "telemetry", "other_processes") or 0 for case in cases), default=0):
        headline = f"{units.plural(others, 'other process')} held the device"
        yield Finding(headline, "If they were busy, the times are too long. Run again on an idle device.", 0.3)


def _of_timing(cases: list[Json]) -> Iterator[Finding]:
    if not (timed := [case for case in cases if field(case, "seconds", "median")]):
        return
    spread, case = max(((scatter(case["seconds"].get("samples") or []), case) for case in timed), key=lambda e: e[0])
    if spread > NOISY:
        headline = f"The samples of {case['name']} scatter by {spread:.0%}"
        yield Finding(headline, "Quieten the machine, or raise benchmark.iters.", min(spread, 0.3))
    clock, least = (field(timed[0], "telemetry", key) for key in ("clock_hz", "least_clock_hz"))
    if (reasons := field(timed[0], "telemetry", "throttling")) and clock and least:
        advice = f"It ran at {clock / 1e6:,.0f} MHz, and fell to {least / 1e6:,.0f}. The peak assumes the full clock."
        yield Finding(f"The chip throttled: {some(reasons)}", advice, max(0.05, 1 - least / clock))
    if len(processes_of(timed[0]["seconds"])) == 1:
        yield Finding("The times come from one process", "Add repeats=5 before comparing this run with another.", 0.02)


def _of_the_profile(run: StoredRun, case: Json) -> Iterator[Finding]:
    shares = {kind: share for kind, share in time_shares(case).items() if share >= LEAST_SHARE}
    model, at_ceiling = field(case, "flops", "model"), case.get("of_ceiling") or 0
    of_flops = attention_flops(case) / model if model else 0
    if share := shares.get("attention"):
        headline, waste = f"Attention takes {share:.0%} of the step", share - at_ceiling * of_flops
        if has_dense_mask(run, case):
            advice = "Its kernel cannot skip what the mask hides. Pass no mask where it is only causal, or try "
            yield Finding(f"{headline} and runs with a dense mask", advice + "compile.strategy=regional.", share + 0.1)
        elif of_flops:
            advice = "Try another workload.attention, or swap in a fused kernel."
            yield Finding(f"{headline} for {of_flops:.0%} of its FLOPs", advice, waste)
    if share := shares.get("other"):
        longest = next((row for row in field(case, "profile", "kernels") or [] if row.get("kind") == "other"), None)
        first = (
            f"The longest is {units.clipped(longest['name'], 44)}, {units.seconds(longest['seconds'])}. "
            if longest
            else ""
        )
        remedy = "Fused custom ops may shorten them." if field(case, "compile", "compiled") else "Compiling fuses them."
        yield Finding(f"Kernels with no matrix work take {share:.0%} of the step", first + remedy, share)
    may_grow = not has_no_room_to_grow(case, run.result)
    if share := shares.get("idle"):
        on_cpu = field(run.result, "device", "kind") == "cpu"
        headline = "Python between operators takes" if on_cpu else "The device waits for the host for"
        advice = "Raise the batch size, or compile or capture more." if may_grow else "Compile or capture more."
        yield Finding(f"{headline} {share:.0%} of the step", advice, share)
    if share := shares.get("communication"):
        advice = "No compute hides it. " + ("Give each rank a larger batch." if may_grow else "Use a faster link.")
        yield Finding(f"Communication takes {share:.0%} of the step", advice, share)
    if (share := shares.get("matmul")) and at_ceiling and model:
        executed = (field(case, "flops", "hardware") or model) / model
        reached = at_ceiling * (executed - of_flops) / share
        if 0 < reached < 0.9:
            advice = f"They take {share:.0%} of the step. Larger or merged products, or max-autotune, may do better."
            yield Finding(f"Matmuls reach {reached:.0%} of the measured ceiling", advice, share * (1 - reached))


def _of_compiling(case: Json) -> Iterator[Finding]:
    if breaks := graph_breaks(case):
        where, count = breaks.most_common(1)[0]
        reason = next((entry.get("reason") for entry in case["compile"]["breaks"] if entry.get("where") == where), None)
        elsewhere = f", and {breaks.total() - count:,} elsewhere" if len(breaks) > 1 else ""
        advice = units.clipped(reason or "", 200) or "Each one ends a fused region and returns to Python."
        headline = f"{units.plural(count, 'graph break')} at {where.rpartition('/')[2]}{elsewhere}"
        yield Finding(headline, advice, min(0.9, 0.3 + 0.05 * breaks.total()))
    if count := field(case, "compile", "recompiles"):
        yield Finding(
            f"{units.plural(count, 'recompile')}", "The timeline names the guard that failed each time.", 0.15
        )
    if (seconds := field(case, "compile", "first_step_seconds")) and field(case, "compile", "cache_misses"):
        advice = "With compile.cache=shared, the next run loads what this one compiled."
        yield Finding(f"The first step took {units.seconds(seconds)}, on a cache miss", advice, 0.025)


def _of_the_count(result: Json, case: Json) -> Iterator[Finding]:
    if not (model := field(case, "flops", "model")):
        return
    extra = 1 - model / max(model, field(case, "flops", "hardware") or 0)
    if field(case, "flops", "by_phase", "recompute") and extra >= LEAST_SHARE:
        advice = "If the activations fit in memory, set workload.checkpointing=false."
        yield Finding(f"{extra:.0%} of the FLOPs are recomputed", advice, extra)
    peaks = field(result, "presets", "detected", "peak") or {}
    full, half = (field(peaks, name, "value") for name in ("fp32", "bf16"))
    if (share := (field(case, "flops", "by_dtype", "fp32") or 0) / model) > 0.5 and full and half and half > 2 * full:
        advice = f"This chip's bf16 peak is {half / full:.0f} times its fp32 peak. Try dtype=bf16 or dtype=amp_bf16."
        yield Finding(f"{share:.0%} of the FLOPs are in fp32", advice, time_shares(case).get("matmul", 0.5))
    for name, flops in flops_by_module(case)[:1]:
        yield Finding(
            f"{name} holds {flops / model:.0%} of the FLOPs", "It has the most matrix work to speed up.", 0.01
        )


def _of_the_bound(result: Json, case: Json) -> Iterator[Finding]:
    bound = case.get("bound") or {}
    if bound.get("fits") is False:
        if (bound.get("state_bytes") or 0) > (bound.get("memory_bytes") or 0):
            advice = "Its weights, gradients and optimizer state alone exceed the memory. Shard it with "
            advice += "distributed.strategy=fsdp2 over more chips, or shrink it."
        else:
            advice = "Its state, KV cache, inputs and outputs exceed the memory. Use a smaller batch or sequence."
        yield Finding(f"Bound: {case['name']} does not fit on one {bound['soc']}", advice, 0.95)
    if bound.get("limit") == "memory":
        headline = f"Bound: on {bound['soc']}, memory traffic holds the MFU to at most {bound['max_mfu']:.1%}"
        advice = "Narrower dtypes for the weights and the KV cache mean fewer bytes to read."
        if not has_no_room_to_grow(case, result):
            advice = "A larger batch, if it has room, does more work for each byte read."
        yield Finding(headline, advice, 0.5 * (1 - bound["max_mfu"]))


def _of_a_suite(cases: list[Json]) -> Iterator[Finding]:
    compared = sorted((case for case in cases if case.get("speedup")), key=lambda case: case["speedup"])
    if slower := [case for case in compared if case["speedup"] < 1 - NOISY]:
        headline = f"{units.plural(len(slower), 'case')} of {len(compared):,} ran slower than the eager reference"
        worst = slower[0]
        yield Finding(
            headline, f"The worst is {worst['name']}, at {units.times(worst['speedup'])}.", 1 - worst["speedup"]
        )
    if compared and (best := compared[-1])["speedup"] > 1 + NOISY:
        yield Finding(
            f"{best['name']} gains the most", f"It is {units.times(best['speedup'])} the reference's speed.", 0.04
        )

    def use(case: Json) -> float:
        return float(max(case.get(key) or 0 for key in ("mfu", "of_ceiling", "bandwidth_use")))

    if rated := [case for case in cases if 0 < use(case) < 1 and field(case, "seconds", "median")]:
        case = max(rated, key=lambda case: case["seconds"]["median"] * (1 - use(case)))
        advice = f"It takes {units.seconds(case['seconds']['median'])}, at {use(case):.0%} of what the device can do."
        yield Finding(f"{case['name']} has the most time to gain", advice, 0.5 * (1 - use(case)))
