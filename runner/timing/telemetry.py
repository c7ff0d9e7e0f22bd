"""Clocks, power and energy, read from a thread: under load, and at no cost to the timing."""

import threading
from statistics import median
from time import perf_counter
from typing import Any, Self

from runner.devices.base import Device, Quantity
from runner.results.records import Telemetry
from runner.timing.modes import Step, keep_busy
from runner.timing.sampling import Agree

# A reading can take the driver 10 ms.
PERIOD_SECONDS = 0.25
# The energy counter moves about ten times a second.
ENERGY_SECONDS = 2.0


class Monitor:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._readings: list[tuple[float, dict[Quantity, Any]]] = []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="telemetry", daemon=True)

    def __enter__(self) -> Self:
        if self._read():
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()

    @property
    def tells_energy(self) -> bool:
        return "energy_joules" in self._readings[0][1]

    def summary(self, start: float, end: float) -> Telemetry | None:
        """Of the readings in that time, or for a short case the last one before its end."""
        earlier = [(at, reading) for at, reading in self._readings if at <= end]
        readings = [reading for at, reading in earlier if at >= start] or [earlier[-1][1]]
        if not any(readings):
            return None

        def over_all(key: Quantity, combine: Any) -> Any:
            values = [reading[key] for reading in readings if reading.get(key) is not None]
            return combine(values) if values else None

        return Telemetry(
            clock_hz=over_all("clock_hz", median),
            least_clock_hz=over_all("clock_hz", min),
            most_clock_hz=max((reading.get("clock_hz") or 0 for _, reading in earlier)) or None,
            power_watts=over_all("power_watts", median),
            throttling=over_all("throttling", lambda lists: sorted(set().union(*lists))),
            other_processes=over_all("other_processes", max),
        )

    def energy(self, step: Step, agree: Agree = bool) -> float | None:
        """Joules for one call, for the whole device."""
        if not agree(self.tells_energy):
            return None
        started = perf_counter()
        calls = keep_busy(self._device, step, ENERGY_SECONDS, agree)
        ended = perf_counter()
        watts = self.watts(started, ended)
        return watts and watts * (ended - started) / calls

    def watts(self, start: float, end: float) -> float | None:
        """The mean power in that time, from the device's energy counter."""
        counts = [(at, r["energy_joules"]) for at, r in self._readings if start <= at <= end and "energy_joules" in r]
        if len(counts) < 2:
            return None
        (first_at, first), (last_at, last) = counts[0], counts[-1]
        return float((last - first) / (last_at - first_at)) or None

    def _read(self) -> bool:
        self._readings.append((perf_counter(), reading := self._device.telemetry()))
        return bool(reading)

    def _poll(self) -> None:
        while not self._stop.wait(PERIOD_SECONDS):
            self._read()
