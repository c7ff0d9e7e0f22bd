"""The chip that a trace was recorded on."""

from collections.abc import Sequence
from dataclasses import dataclass

from runner.results.presets import Preset
from runner.results.result import DeviceInfo
from runner.units import some

UNNAMED = {"cpu": "CPU", "cuda": "unnamed GPU", "npu": "Ascend NPU"}


@dataclass
class Chip:
    device: DeviceInfo
    preset: Preset | None = None
    note: str | None = None


def chip_of(device: DeviceInfo, clock: float | None, asked: Preset | None, presets: Sequence[Preset]) -> Chip:
    """`asked` names the chip only where the trace does not. Else it gets a bound, like any chip that is not there."""
    candidates = [soc for soc in (asked, *presets) if soc and soc.kind == device.kind]
    named, cores = device.name, device.extra.get("cube_cores")
    unnamed = UNNAMED[device.kind or "cpu"]
    if preset := next((soc for soc in candidates if named in soc.device_names), None):
        return Chip(device, preset)
    if asked and asked.kind == device.kind:
        device.name = named or f"{unnamed} taken as {asked.name}"
        if cores and _cores(asked) not in (None, cores):
            return Chip(device, asked, f"The profile's chip has {cores} cube cores, and a {asked.name} has not.")
        return Chip(device, asked, f"The trace's {named} is taken as {asked.name}." if named else None)
    device.name = named or unnamed
    if device.kind == "cpu":
        return Chip(device)
    alike = [soc for soc in candidates if soc.clock and soc.clock.value == clock and cores in (None, _cores(soc))]
    if cores and (preset := _of_these_cubes(alike, cores, clock)):
        device.name = preset.name
        return Chip(device, preset)
    cause = f"No preset is known for {named}" if named else "The trace does not name its chip"
    hint = f" Its clock is that of {some([soc.name for soc in alike])}." if alike else ""
    return Chip(device, None, f"No MFU. {cause}: add soc=NAME.{hint}")


def _cores(soc: Preset) -> float | None:
    return soc.cores["cube"].value if "cube" in soc.cores else None


def _of_these_cubes(alike: list[Preset], cores: int, clock: float | None) -> Preset | None:
    """Several parts have the same cubes at the same clock. They share a peak, but not their memory."""
    if not alike or not clock or len({soc.peak["fp16"].value for soc in alike if "fp16" in soc.peak}) != 1:
        return None
    first = alike[0]
    name = f"Ascend of {cores} cube cores at {clock / 1e6:.0f} MHz"
    return Preset(name, "npu", dtypes=first.dtypes, peak=first.peak, cores=first.cores, clock=first.clock)
