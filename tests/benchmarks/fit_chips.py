"""python -m tests.benchmarks.fit_chips: writes runner/predict/fits/ from measured/ and ../shared/data."""

import json
from collections import Counter
from dataclasses import asdict, replace
from functools import cache

from runner.config.composer import Composer
from runner.predict.chip import FITS, Chip, hardware_of
from runner.predict.costs import PARTS
from runner.predict.fitting import refit
from runner.predict.kernels import Attention, MemoryBound
from runner.predict.samples import Sample, Samples
from runner.results.presets import Fit, spelling
from tests.benchmarks import published_kernels as published
from tests.benchmarks.measured import load_samples

AICONFIGURATOR = "NVIDIA's aiconfigurator at 095f58a"
OURS = "our own kernel and step times with torch 2.11"
HOPPER_SPREADS = {"eager": 0.07, "compiled": 0.1, "host": 0.15}
# The published times of longer matmuls on Hopper are partly at the power cap, which the model adds by itself.
MOST_UNTHROTTLED_FLOPS = 2e10
FITTED_SHARE_OF_GEMMS = 16


@cache
def preset(name):
    return next(each for each in Composer(None).presets if spelling(each.name) == spelling(name))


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


def hopper(soc, prior=()):
    source = f"{OURS}, and the small matmuls and NCCL times of {AICONFIGURATOR}"
    samples = load_samples(soc)
    small = [each for each in published.gemms(soc) if is_fitted_to(each) and only(each).flops < MOST_UNTHROTTLED_FLOPS]
    samples.calls += [replace(each, weight=0.2) for each in small]
    samples.collectives = published.collectives(soc)
    return refit(start(soc, source, prior, attention=["cudnn", "cudnn"], spreads=HOPPER_SPREADS), samples)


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
    prior = {name: value for name, value in prior.items() if not name.startswith(("power", "math matmul fp"))}
    chip = refit(start("a100", source, prior, attention=["flash", "efficient"]), Samples(calls))
    # A matmul's floor and traffic say nothing of other kernels, which keep their share of the bandwidth.
    found = chip.fit.coefficients
    for part in ("floor", "memory"):
        found[f"{part} matmul"] = float(f"{found[f'{part} matmul'] * found[part] / prior[part]:.4g}")
        found[part] = prior[part]
    return refit(chip, Samples(collectives=published.collectives("a100")))


def ascend_910b4_1(calls):
    source = "kernel times from inference in Huawei's msopmodeling 1.0.9. Its links and its host are assumed"
    return refit(start("910b4-1", source, spreads={"eager": 0.25, "compiled": 0.25}), Samples(calls))


def ascend_910b1(prior):
    source = (
        "a training profile in Huawei's msprof-analyze at 8399c1c, of a chip with 24 cube cores that is probably one. "
        "Its attention is the 910B4-1's, scaled, and its links and its host are assumed"
    )
    return refit(start("910b1", source, prior, spreads={"eager": 0.2, "compiled": 0.2}), Samples(published.ascend_910b1()))


def main():
    h200 = hopper("h200")
    h100 = hopper("h100_sxm", h200.fit.coefficients)
    b4 = ascend_910b4_1(published.ascend_910b4_1())
    for chip in (h200, h100, a100(h100.fit.coefficients), b4, ascend_910b1(b4.fit.coefficients)):
        path = FITS / f"{chip.fit.chip.lower()}.json"
        path.write_text(json.dumps(asdict(chip.fit), indent=0) + "\n")
        print(f"{path}: {len(chip.fit.coefficients)} coefficients")


if __name__ == "__main__":
    main()
