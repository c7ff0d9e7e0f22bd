import random

import pytest

from runner.scripts.calls import size_terms
from runner.scripts.fits import Fit
from runner.scripts.optimizers import Optimizers


@pytest.mark.parametrize("seed", range(5))
def test_an_encoder_decoder_of_any_size_is_estimated_or_refused(seed):
    draw, fit, answered = random.Random(seed), Fit(), 0
    for _ in range(200):
        batch, source, target = draw.randint(1, 64), draw.randint(16, 8192), draw.randint(16, 8192)
        flops = batch * (10**9 * (source + 2 * target) + 10**5 * (source**2 + source * target + target * (target + 1)))
        terms = size_terms(((batch, source), (batch, target)))
        if (estimate := fit.estimate(terms)) and estimate.is_checked:
            assert estimate.flops == pytest.approx(flops, rel=1e-6)
            answered += 1
        else:
            fit.add(terms, flops)
    assert answered > 180


def test_a_step_function_shows_in_the_error():
    fit = Fit()
    for length in (10, 70, 130, 60, 100, 190):
        fit.add(size_terms(((1, length),)), -(-length // 64) * 10**6)
    assert fit.estimate(size_terms(((1, 90),))).error > 0.01 * 2 * 10**6


def test_an_optimizer_that_falls_silent_gives_way():
    optimizers = Optimizers()
    assert [optimizers.ends_step(each) for each in (1, 2, 1, 1, 2)] == [True, True, False, False, True]
    assert [optimizers.ends_step(1) for _ in range(40)][-5:] == [True] * 5
