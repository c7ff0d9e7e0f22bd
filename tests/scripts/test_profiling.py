import pytest

from runner.scripts.profiling import usual_idle


@pytest.mark.parametrize(
    ("usual", "profiled_idle", "lead", "idle"),
    [
        pytest.param(104, 8, 50, 0, id="queued work covers the gaps, so the 4 more are the clock's"),
        pytest.param(104, 8, 6, 2, id="it covers a part of them"),
        pytest.param(104, 8, 0, 4, id="nothing is queued"),
        pytest.param(150, 80, 1, 50, id="the host sets the pace, and the profiler slows it more"),
        pytest.param(150, 8, 50, 40, id="a stall that the profiled step lacks is too long for a clock"),
    ],
)
def test_a_faster_clock_in_the_profiled_step_is_no_idle_time(usual, profiled_idle, lead, idle):
    assert usual_idle(usual, 100, profiled_idle, lead) == pytest.approx(idle)
