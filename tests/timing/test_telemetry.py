import time

import pytest

from runner.devices.cpu import Cpu
from runner.results.records import Telemetry
from runner.timing.telemetry import Monitor


def test_the_monitor_reads_a_device_from_its_thread():
    class Meter(Cpu):
        def telemetry(self):
            return {"energy_joules": 300 * time.perf_counter(), "clock_hz": 1e9, "throttling": ["power cap"]}

    with Monitor(Meter()) as monitor:
        start = time.perf_counter()
        while not monitor.watts(start, time.perf_counter() - 0.5):
            time.sleep(0.05)
    end = time.perf_counter()
    assert monitor.watts(start, end) == pytest.approx(300, rel=0.2)
    assert monitor.summary(start, end) == Telemetry(
        clock_hz=1e9, least_clock_hz=1e9, most_clock_hz=1e9, throttling=["power cap"]
    )
