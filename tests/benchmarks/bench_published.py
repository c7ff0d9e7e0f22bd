"""Predictions against what others have published: matmuls, and three tables of training throughput.

No judged row was fitted to. Each table was made with software that is not ours, so it is judged twice: as shipped, and
with one factor for each kind of time, fitted to the table's other models. The trivial guess learns from those too.
"""

from collections import defaultdict
from statistics import median

import numpy as np

from runner.predict.chip import chip_model
from runner.predict.kernels import Matmul
from tests.benchmarks import published_kernels as published
from tests.benchmarks import published_tables as tables
from tests.benchmarks.fit_chips import ascend_kernels, is_fitted_to, only
from tests.benchmarks.harness import Comparison
from tests.benchmarks.measurements import preset

FEWEST_ROWS = 256


def percent(predicted, true):
    return 100 * abs(predicted / true - 1)


def against_the_guess(what, ours, guess, target=None):
    return Comparison(f"{what} (trivial guess {guess:.1f}%)", ours, unit="%", target=target)


def is_tall(sample):
    return isinstance(only(sample), Matmul) and only(sample).m >= FEWEST_ROWS


def guess_errors(judged, fitted, peaks=(1, 1)):
    share = median(only(each).flops / each.seconds for each in fitted) / peaks[1]
    return [percent(only(each).flops / (share * peaks[0]), each.seconds) for each in judged]


def ascend_matmuls():
    """The 910B4-1's are all that the fit has, so each weight's shape is left out of it in turn."""

    def weight(sample):
        return isinstance(only(sample), Matmul) and (only(sample).n, only(sample).k)

    calls, ours, guess = published.ascend_910b4_1(), [], []
    tall = list(filter(is_tall, calls))
    for shape in dict.fromkeys(map(weight, tall)):
        chip = ascend_kernels([each for each in calls if weight(each) != shape])
        judged = [each for each in tall if weight(each) == shape]
        ours += [percent(chip.busy_seconds(each.kernels), each.seconds) for each in judged]
        guess += guess_errors(judged, [each for each in tall if weight(each) != shape])
    yield against_the_guess(f"{len(ours)} matmuls of the 910B4-1, median", median(ours), median(guess))
    chip, judged = chip_model(preset("910b1")), list(filter(is_tall, published.ascend_910b1()))
    other = [percent(chip.busy_seconds(each.kernels), each.seconds) for each in judged]
    guessed = guess_errors(judged, tall, [preset(name).peak["bf16"].value for name in ("910b1", "910b4-1")])
    yield against_the_guess(f"{len(other)} matmuls of the 910B1, median", median(other), median(guessed))
    yield against_the_guess("all 910B matmuls, median", median(ours + other), median(guess + guessed), target=7)


def nvidia_matmuls():
    for soc in published.DEVICES:
        chip, tall = chip_model(preset(soc)), list(filter(is_tall, published.gemms(soc)))
        judged = [each for each in tall if not is_fitted_to(each)][::7]
        ours = median(percent(chip.busy_seconds(each.kernels), each.seconds) for each in judged)
        guess = median(guess_errors(judged, list(filter(is_fitted_to, tall))))
        yield against_the_guess(f"{len(judged)} matmuls of the {preset(soc).name}, median", ours, guess)


def table(name, rows, target, *, halves_judged=(0, 1), must_halve=False):
    from runner.predict.step import count_step
    from runner.workloads.hf.recipe import HfRecipe

    # Each generation of chips ran its own software.
    groups, errors, counted = defaultdict(list), defaultdict(list), {}
    for row, half in zip(rows, tables.halves(rows), strict=True):
        if (key := (row.model, row.workload.seq)) not in counted:
            counted[key] = count_step(HfRecipe(row.workload)).flops
        # The guess gets the better of two ways to count attention.
        rate = np.array([counted[key].model, counted[key].full_square]) / row.workload.seq * row.tokens_per_second
        groups[row.chip.peak["bf16"].value].append((row, half, row.predict(), rate))
    for group in groups.values():
        for judged in halves_judged:
            others = [each for each in group if each[1] != judged]
            factors = tables.factors_for([each[2].split for each in others], [each[0].seconds for each in others])
            for row, _, prediction, rate in (each for each in group if each[1] == judged):
                alike = [each[3] for each in others if (each[0].chip.name, each[0].dtype) == (row.chip.name, row.dtype)]
                scaled = sum(factors.get(kind, 1) * seconds for kind, seconds in prediction.split.items())
                errors["shipped"].append(percent(row.seconds, prediction.seconds))
                errors["scaled"].append(percent(row.seconds, scaled))
                errors["guess"].append(percent(np.median(alike or [each[3] for each in others], axis=0), rate))
                errors["outside"].append(100 * (not prediction.low <= row.seconds <= prediction.high))
    shipped, scaled, guess, outside = (
        np.mean(errors[key], 0).min() for key in ("shipped", "scaled", "guess", "outside")
    )
    name, target = f"{name}, {len(errors['guess'])} rows", min(target, guess / 2) if must_halve else target
    yield against_the_guess(f"{name}, as shipped", shipped, guess, target)
    yield against_the_guess(f"{name}, with factors", scaled, guess, target)
    yield Comparison(f"{name}, outside the range as shipped", outside, unit="%", target=10)


def measure(device):
    if not published.DATA.is_dir():
        print("Skipped: the published data is not in ../shared/data.")
        return
    yield from ascend_matmuls()
    yield from nvidia_matmuls()
    yield from table("MindSpeed-LLM", list(tables.mindspeed()), 12, halves_judged=(1,))
    yield from table("llm-foundry", list(tables.llm_foundry()), 5, must_halve=True)
    yield from table("torchtitan", list(tables.torchtitan()), 5, must_halve=True)
