"""Inductor's and Dynamo's settings, for one run."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from runner.optimize.inductor.ascend_rules import soc_rules
from runner.optimize.inductor.ascend_settings import core_limit
from runner.optimize.inductor.layers import Layer, Profile
from runner.pipeline import Facts, Run, Settings, Stage
from runner.results.store import write_json


@dataclass
class InductorStage(Layer, Stage):
    """The fields of `Layer` hold the user's own values. They win over exported variables, and those over `profile`."""

    profile: Profile = field(default_factory=Profile)

    def environment(self, settings: Settings) -> dict[str, str | None]:
        # The back end reads its other variables when `run` imports it, by which time the device is known.
        return core_limit(self.ascend)

    def run(self, run: Run, folder: Path) -> Facts | None:
        from runner.optimize.inductor.apply import apply_settings

        rows, code_key = apply_settings(self, self.profile, run.device, run.exported, folder, run.undo, run.importing)
        if code_key:
            run.code_keys["inductor.ascend"] = code_key
        facts = {"settings": list(map(asdict, rows)), "derived": self._derived_for_absent_chip(run)}
        write_json(folder / "settings.json", facts)
        return facts

    def _derived_for_absent_chip(self, run: Run) -> Facts | None:
        """What the rules give for a preset that is not the chip here. It is shown and never applied."""
        preset = run.settings.soc
        if not (self.profile.soc_rules and preset and preset.soc_version) or (
            run.chip and run.chip.name == preset.name
        ):
            return None
        cubes = int(preset.cores["cube"].value) if "cube" in preset.cores else None
        mode = self.ascend.indirect_memory_mode if self.ascend else None
        return {"soc": preset.name, "settings": soc_rules(preset.soc_version, cubes, mode)}
