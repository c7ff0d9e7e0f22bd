import pytest

from tests.results import samples
from tests.results.samples import count, profiled_case


def lost_ms(case, **fields):
    return {name: 1000 * seconds for name, seconds in samples.record(case, **fields).cases[0].losses.items()}


def test_the_losses_by_hand():
    """Of 250 ms, 100 TFLOP need 100 ms at the peak and 125 at the ceiling: 100 for matmuls, 25 for attention."""
    expected = {"peak_not_sustained": 25, "idle": 10, "other_kernels": 50, "attention_below_ceiling": 55}
    expected |= {"matmul_below_ceiling": 10, "communication": 0, "recomputation": 0}
    assert lost_ms(profiled_case()) == pytest.approx(expected)


def test_matmuls_that_beat_the_ceiling_do_not_hide_slow_attention():
    """80 TFLOP in 88 ms: at that rate the whole step needs 110 ms, and attention 22 of its 102."""
    losses = lost_ms(profiled_case(matmul=0.088, attention=0.102))
    assert (losses["peak_not_sustained"], losses["attention_below_ceiling"]) == pytest.approx((10, 80))


def test_two_ranks_lose_what_one_does():
    """The totals are both ranks'. The operators and the profile are rank 0's."""
    both = count(model=2 * 10**14, hardware=2 * 10**14, by_dtype={"bf16": 2 * 10**14})
    assert lost_ms(profiled_case(flops=both), device={"count": 2}) == pytest.approx(lost_ms(profiled_case()))


@pytest.mark.parametrize(("kind", "useful_ms"), [("accelerator", 100), ("cpu", 125)])
@pytest.mark.parametrize(
    "facts", [{}, {"profile": None}, {"matmul": 0.01, "other": 0.2}, {"flops": count(hardware=2e14)}]
)
def test_the_losses_and_the_useful_work_sum_to_the_step(kind, useful_ms, facts):
    case = profiled_case(**facts)
    losses = lost_ms(case, kind=kind).values()
    assert min(losses) >= 0
    assert sum(losses) + useful_ms == pytest.approx(1000 * case["seconds"]["median"])
