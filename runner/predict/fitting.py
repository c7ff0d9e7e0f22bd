"""Fits a chip's coefficients to measured times. Each stays near its prior where the samples say little about it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from runner.predict import costs, host, links
from runner.predict.chip import STEP_SHAPES, Chip
from runner.predict.costs import SHAPES, Array, Coefficients, Hardware
from runner.predict.kernels import Collective
from runner.predict.samples import HostSample, Sample, Samples

STEPS = 25
NUDGE = 1e-3
OUTLIER = 0.06
"""The error, as a logarithm, past which a sample counts less than its square."""
PULL = 0.02
"""Moving a coefficient by a factor costs as much as this many samples that are off by that factor."""
WEIGHTY_SECONDS = 5e-5
"""A shorter kernel scatters more and is less of a step, so it counts for less."""
Model = Callable[[Array], tuple[Array, Array]]
"""From the coefficients' logarithms to those of the samples' times, and their Jacobian."""


def refit(chip: Chip, samples: Samples, pull: float = PULL) -> Chip:
    """What the samples do not cover stays as `chip` has it. Few or noisy samples need a stronger `pull`."""

    stages: list[tuple[Callable[[Chip, Any], dict[str, float]], Sequence[object]]] = [
        (partial(_fit_kernels, pull=pull), samples.calls),
        (_fit_power, samples.loops),
        (_fit_host, samples.host),
        (_fit_links, samples.collectives),
    ]
    for fit, given in stages:
        if given:
            found = sorted((chip.fit.coefficients | fit(chip, given)).items())
            rounded = {name: float(f"{value:.4g}") for name, value in found}
            chip = replace(chip, fit=replace(chip.fit, coefficients=rounded), _parts={})
    return chip


def _solve(model: Model, prior: Coefficients, truth: Array, weights: Array, pulls: Array) -> dict[str, float]:
    """Damped Gauss-Newton on the logarithms. scipy's solver would soften the prior along with the outliers."""
    centre = np.log(list(prior.values()))
    point, wanted = centre.copy(), np.log(truth)
    for step in range(STEPS):
        predicted, jacobian = model(point)
        errors = wanted - predicted
        weighted = sparse.diags(weights / np.hypot(1, errors / OUTLIER)) @ (jacobian := sparse.csr_matrix(jacobian))
        normal = (jacobian.T @ weighted).toarray() + np.diag(pulls)
        move = np.linalg.solve(normal, weighted.T @ errors - pulls * (point - centre))
        point += np.clip(move, -0.7, 0.7) * (1 if step < STEPS / 2 else 0.5)
    return dict(zip(prior, np.exp(point).tolist(), strict=True))


def _pulls(prior: Coefficients, pull: float) -> Array:
    """The factors that all samples share are nearly free, so that they take up a difference between two chips."""
    return np.array([pull / 100 if name in (*costs.PARTS, "host") else pull for name in prior])


def _fit_kernels(chip: Chip, samples: Sequence[Sample], pull: float) -> dict[str, float]:
    known, hardware = chip.fit.coefficients, chip.hardware
    kernels = {kernel: row for row, kernel in enumerate(dict.fromkeys(k for each in samples for k in each.kernels))}
    terms = [costs.terms_of(chip.as_run(kernel), hardware) for kernel in kernels]
    traits = dict.fromkeys((trait for each in terms for part in each.traits for trait in part), 1.0)
    prior = {name: known.get(name, usual) for name, usual in (SHAPES | traits).items()}
    column = {name: position for position, name in enumerate(prior)}
    has = [
        _matrix([{column[name]: 1 for name in each.traits[part]} for each in terms], len(prior)) for part in range(3)
    ]
    holds = _matrix([{kernels[key]: count for key, count in each.kernels.items()} for each in samples], len(kernels))
    return _solve(
        _kernel_model(terms, hardware, has, holds),
        prior,
        np.array([each.seconds for each in samples]),
        np.array([each.weight * min(1, max(0.1, each.seconds / WEIGHTY_SECONDS)) for each in samples]),
        _pulls(prior, pull),
    )


def _kernel_model(terms: Sequence[costs.Terms], hardware: Hardware, has: list[Any], holds: Any) -> Model:
    def model(point: Array) -> tuple[Array, Array]:
        factors = np.exp(np.column_stack([each @ point for each in has]))
        shapes = dict(zip(SHAPES, np.exp(point), strict=False))

        def times(shapes: Coefficients) -> Array:
            return costs.joined(costs.plain_parts(terms, hardware, shapes) * factors, shapes)

        parts = costs.plain_parts(terms, hardware, shapes) * factors
        seconds = costs.joined(parts, shapes)
        by_part = [costs.joined(parts * (1 + NUDGE * unit), shapes) - seconds for unit in np.eye(3)]
        by_shape = [times(shapes | {name: value * (1 + NUDGE)}) - seconds for name, value in shapes.items()]
        by_trait: Any = sum(sparse.diags(change) @ each for change, each in zip(by_part, has, strict=True))
        slopes = sparse.hstack([np.column_stack(by_shape), by_trait[:, len(SHAPES) :]]) / NUDGE
        return np.log(holds @ seconds), sparse.diags(1 / (holds @ seconds)) @ holds @ slopes

    return model


def _matrix(rows: Sequence[dict[int, int]], width: int) -> Any:
    values = [value for row in rows for value in row.values()]
    starts = np.cumsum([0, *map(len, rows)])
    return sparse.csr_matrix((values, [at for row in rows for at in row], starts), (len(rows), width), dtype=float)


def fit_few(
    chip: Chip, usual: Coefficients, predict: Callable[[Chip], list[float]], truth: list[float], pull: float
) -> dict[str, float]:
    """For a handful of coefficients, whose slopes can each be tried."""
    prior = {name: chip.fit.coefficients.get(name, value) for name, value in usual.items()}

    def times(point: Array) -> Array:
        coefficients = chip.fit.coefficients | dict(zip(prior, np.exp(point), strict=True))
        return np.log(predict(replace(chip, fit=replace(chip.fit, coefficients=coefficients))))

    def model(point: Array) -> tuple[Array, Array]:
        here = times(point)
        return here, np.column_stack([times(point + NUDGE * unit) - here for unit in np.eye(len(point))]) / NUDGE

    return _solve(model, prior, np.array(truth), np.ones(len(truth)), _pulls(prior, pull))


def _fit_power(chip: Chip, loops: Sequence[Sample]) -> dict[str, float]:
    def predict(trial: Chip) -> list[float]:
        return [trial.sustained(each.kernels).total_seconds(each.kernels) for each in loops]

    # From almost 0, the slope's logarithm would take too many steps to matter.
    usual = STEP_SHAPES | {"power slope": 0.2}
    return fit_few(chip, usual, predict, [each.seconds for each in loops], 1e-3)


def _fit_host(chip: Chip, steps: Sequence[HostSample]) -> dict[str, float]:
    def predict(trial: Chip) -> list[float]:
        return [seconds(replace(trial, in_training=step.in_training), step) for step in steps]

    def seconds(trial: Chip, step: HostSample) -> float:
        calls = (count * trial.host_seconds(name, launches=does) for (name, does), count in step.calls.items())
        return trial.start_seconds + sum(calls)

    seen = {host.host_class(name, "eager", launches) for each in steps for name, launches in each.calls}
    usual = {"host": 1.0, "host autograd": host.AUTOGRAD} | {
        name: value for name, value in host.HOST_SHAPES.items() if name in seen
    }
    return fit_few(chip, usual, predict, [each.seconds for each in steps], PULL)


def _fit_links(chip: Chip, samples: Sequence[tuple[Collective, float]]) -> dict[str, float]:
    def predict(trial: Chip) -> list[float]:
        return [trial.collective_seconds(each) for each, _ in samples]

    traits = {trait: 1.0 for each, _ in samples for trait in links.traits_of(each, each.ranks)}
    usual = {name: value for name, value in links.LINK_SHAPES.items() if "network" not in name}
    return fit_few(chip, usual | traits, predict, [seconds for _, seconds in samples], PULL)
