"""python -m tests.benchmarks.fit_chips: writes runner/predict/fits/ from measured/ and ../shared/data."""

import json
from collections import Counter
from dataclasses import asdict, replace

from runner.predict.chip import FITS, STEP_SHAPES, Chip, hardware_of
from runner.predict.fitting import fit_few, refit
from runner.predict.host import HOST_SHAPES
from runner.predict.job import Job
from runner.predict.kernels import Attention, MemoryBound
from runner.predict.samples import Sample, Samples
from runner.predict.step import Predictor
from runner.results.presets import Fit
from tests.benchmarks import published_kernels as published
from tests.benchmarks import published_tables as tables
from tests.benchmarks.measurements import load_samples, preset, quantised_decode_steps
from tests.benchmarks.measurements import steps as measured_steps
from tests.benchmarks.predicted_steps import FITTED, recipe_for, recipe_of

AICONFIGURATOR = "NVIDIA's aiconfigurator at 095f58a"
OURS = "our own kernel and step times with torch 2.11"
HOPPER_SPREADS = {"eager": 0.1, "compiled": 0.15, "host": 0.35}
ASCEND_SPREADS = {"eager": 0.25, "compiled": 0.25}
# The published times of longer matmuls on Hopper are partly at the power cap, which the model adds by itself.
MOST_UNTHROTTLED_FLOPS = 2e10
FITTED_SHARE_OF_GEMMS = 16
PULL = 0.1
COMPILED = {
    name: HOST_SHAPES[name] for name in ("host compiled launch", "host region", "host triton", "host custom_op")
}
COMPILED |= {"fused: traffic": 0.8, "fused: host": 0.5}
COMPILED |= dict.fromkeys(("decoder: gap", "decoder: floor", "decoder: streaming"), 1.0)
QUANTISED = {f"decoder: {dtype} weights, {rows} rows": 1.0 for dtype in ("int8", "int4") for rows in ("few", "many")}
QUANTISED["decoder: int8 activations"] = 1.0


def start(soc, source, coefficients=(), **rest):
    chip = preset(soc)
    fit = Fit(chip.name, chip.kind, source, chip.peak["bf16"].value, chip.bandwidth.value, **rest)
    fit.coefficients = dict(coefficients)
    return Chip(chip, hardware_of(chip, fit), fit, source)


def only(sample):
    return next(iter(sample.kernels))


def is_fitted_to(gemm):
    """By the weight's shape, so that a judged row has no neighbour in the fit that differs only in its rows."""
    return published.fold_of((only(gemm).n, only(gemm).k), FITTED_SHARE_OF_GEMMS) == 0


def kernels_of_step(profile):
    kernels = Counter()
    for call in profile:
        kernels.update({kernel: count * call.weight for kernel, count in call.kernels.items()})
    return kernels


def at_burst_clock(chip, profile):
    """A call counts by its share of the step, since the step is what users ask about."""
    held = chip.sustained(kernels_of_step(profile))
    total = sum(call.seconds * call.weight for call in profile)
    for call in profile:
        seconds = call.seconds * chip.busy_seconds(call.kernels) / held.busy_seconds(call.kernels)
        weight = min(8, 1 + 100 * call.seconds * call.weight / total)
        # A fast matmul in a step tells of the clock, which would then be fitted twice.
        yield Sample(call.kernels, seconds, 0.2 if only(call).flops / call.seconds > chip.fit.peak * 0.6 else weight)


def fit_to_steps(chip, samples, profiles):
    """The kernels' coefficients and the clock's depend on each other, so they take turns."""
    chip = refit(chip, samples, PULL)
    for _ in range(2):
        calls = [each for profile in profiles for each in at_burst_clock(chip, profile)]
        chip = refit(chip, Samples([*samples.calls, *calls]), PULL)
        loops = list(samples.loops)
        for profile in profiles:
            kernels = kernels_of_step(profile)
            gaps = STEP_SHAPES["gap"] * kernels.total()
            loops.append(Sample(kernels, sum(call.seconds * call.weight for call in profile) + gaps))
        chip = refit(chip, Samples(loops=loops))
        # It is the unprofiled steps' time beyond their kernels, and these loops cannot tell it.
        chip.fit.coefficients["gap"] = STEP_SHAPES["gap"]
    return chip


def hopper(soc, prior=()):
    source = f"{OURS}, and the small matmuls and NCCL times of {AICONFIGURATOR}"
    samples, profiles = load_samples(soc)
    # The two are one die, and attention over many queries hardly waits for memory.
    twins = load_samples("h200" if soc == "h100_sxm" else "h100_sxm")[0].calls
    samples.calls += [each for each in twins if isinstance(only(each), Attention) and only(each).queries > 1]
    small = [each for each in published.gemms(soc) if is_fitted_to(each) and only(each).flops < MOST_UNTHROTTLED_FLOPS]
    samples.calls += [replace(each, weight=0.1) for each in small]
    samples.collectives = published.collectives(soc)
    chip = start(soc, source, prior, attention=["cudnn", "cudnn"], spreads=HOPPER_SPREADS)
    return fit_to_steps(chip, samples, list(profiles.values()))


def fit_compiled(chip, soc):
    """Compiled code has other kernels than the trace shows, and costs the host far more for each."""
    steps = []
    for step in measured_steps():
        if step["name"] in FITTED and step["soc"] == soc and step["mode"] != "eager":
            decodes = FITTED[step["name"]][0] == "decode"
            job = Job(compiled=True, fused=step["mode"] == "fused" and not decodes, graphed=decodes)
            steps.append((recipe_of(step["name"]), job, step["seconds"]))
    return fit_to_whole_steps(chip, COMPILED, steps)


def fit_quantised(chip):
    job = Job(compiled=True, graphed=True)
    steps = [(recipe_for(overrides), job, seconds) for overrides, seconds in quantised_decode_steps()]
    return fit_to_whole_steps(chip, QUANTISED, steps)


def fit_to_whole_steps(chip, usual, steps):
    predictors = []
    for recipe, job, _ in steps:
        with Predictor(recipe, chip.preset) as predictor:
            predictor.traced(job)
        predictors.append((predictor, job))

    def predict(trial):
        for predictor, _ in predictors:
            predictor.use(trial)
        return [predictor.predict(job).seconds for predictor, job in predictors]

    found = fit_few(chip, usual, predict, [seconds for *_, seconds in steps], 0.02)
    chip.fit.coefficients |= {name: float(f"{value:.4g}") for name, value in found.items()}
    return chip


def a100(prior):
    source = (
        f"the matmul and NCCL times of {AICONFIGURATOR}, and the best rates of attention in the FlashAttention-2 "
        "paper. Its other kernels and its host are the H100's, scaled"
    )
    calls = list(filter(is_fitted_to, published.gemms("a100")))
    for backward, share in ((False, 0.73), (True, 0.63)):
        call = Attention(1, 16, 16, 16384, 16384, 128, backward=backward, kernel="flash")
        calls.append(Sample(Counter([call]), call.flops / (share * preset("a100").peak["bf16"].value), weight=10))
    # Its published matmuls were timed in loops, at whatever clock it holds.
    prior = {
        name: value for name, value in prior.items() if not name.startswith(("power", "math matmul fp", "fused: "))
    }
    chip = refit(start("a100", source, prior, attention=["flash", "efficient"]), Samples(calls))
    # A matmul's floor and traffic say nothing of other kernels, which keep their share of the bandwidth.
    found = chip.fit.coefficients
    for part in ("floor", "memory"):
        found[f"{part} matmul"] = float(f"{found[f'{part} matmul'] * found[part] / prior[part]:.4g}")
        found[part] = prior[part]
    return refit(chip, Samples(collectives=published.collectives("a100")))


def ascend_kernels(calls):
    """The 910B1 has the 910B4-1's memory, so its memory-bound kernels join in. Its matmuls are only judged."""
    calls = [*calls, *(each for each in published.ascend_910b1() if isinstance(only(each), MemoryBound))]
    return refit(start("910b4-1", ""), Samples(calls, collectives=published.hccl_all_reduces()))


def ascend():
    """Nobody has published kernel times of attention or of gradients in training, so whole steps must tell them."""
    source = (
        "kernel times of the 910B4-1 and 910B1 in Huawei's msopmodeling 1.0.9 and msprof-analyze, an HCCL profile, "
        "and half the models in MindSpeed-LLM's table at 1ea3922. The host's costs are assumed"
    )
    # The vector units' softmax sets the pace, so a head narrower than 128 saves no time.
    narrow = {f"math head of {width}": round(128 / width, 2) for width in (32, 64, 96)}
    prior = ascend_kernels(published.ascend_910b4_1()).fit.coefficients | narrow
    chip = start("910b2", source, prior, also=["910B1", "910B4-1"], spreads=ASCEND_SPREADS)
    rows = list(tables.mindspeed())
    rows = [row for row, half in zip(rows, tables.halves(rows), strict=True) if half == 0]
    splits = [replace(row, chip=replace(row.chip, fit=chip.fit)).predict().split for row in rows]
    # The other factors are MindSpeed's own: it hides collectives behind matmuls, for one.
    factors, found = tables.factors_for(splits, [row.seconds for row in rows]), chip.fit.coefficients
    of_gradients = 1 + 1.5 * (factors["matmul"] - 1)
    scales = {"math attention": factors["attention"], "math matmul nn": of_gradients, "math matmul tn": of_gradients}
    found |= {name: float(f"{found.get(name, 1) * scale:.4g}") for name, scale in scales.items()}
    return chip


def save(chip):
    path = FITS / f"{chip.fit.chip.lower()}.json"
    path.write_text(json.dumps(asdict(chip.fit), indent=0) + "\n")
    print(f"{path}: {len(chip.fit.coefficients)} coefficients")
    return chip.fit.coefficients


def main():
    save(a100(save(hopper("h100_sxm", save(fit_quantised(fit_compiled(hopper("h200"), "h200")))))))
    save(ascend())


if __name__ == "__main__":
    main()
