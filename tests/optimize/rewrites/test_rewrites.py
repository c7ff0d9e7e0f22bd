"""Runs the checks in on_device/. Triton picks its interpreter when it is imported, so they need their own process."""

from pathlib import Path

import pytest
import torch

from runner.optimize.kernels.dropout import dropout_factors, new_draws
from tests.optimize.fused.test_kernels import run_checks

CHECKS = sorted(Path(__file__).with_name("on_device").glob("check_*.py"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_rewritten_code_agrees_with_eager(device):
    run_checks(CHECKS, device)


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_dropout_shows_no_pattern(probability):
    """Each statistic is a sum of uncorrelated terms of variance 1, and is held to five standard deviations."""
    torch.manual_seed(0)
    size = 1024
    kept = dropout_factors(*(new_draws([size], torch.device("cpu")) for _ in range(2)), probability) > 0
    unit = (kept.double() - (1 - probability)) / (probability * (1 - probability)) ** 0.5
    corners = unit[::2, ::2] * unit[1::2, ::2] * unit[::2, 1::2] * unit[1::2, 1::2]
    for terms in (unit, unit[1:] * unit[:-1], unit[:, 1:] * unit[:, :-1], corners):
        assert terms.sum().abs() < 5 * terms.numel() ** 0.5
    for lines in (unit, unit.T):
        assert lines.sum(1).abs().max() < 5 * size**0.5
        correlations = (lines @ lines.T / size**0.5)[~torch.eye(size, dtype=torch.bool)]
        assert correlations.std().item() == pytest.approx(1, abs=0.02)
