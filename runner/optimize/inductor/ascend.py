"""The Ascend settings, put into torch_npu's Inductor back end and read back from it."""

import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from runner.devices.base import Device
from runner.devices.npu import Npu
from runner.errors import InputError
from runner.optimize.inductor import ascend_rules as rules
from runner.optimize.inductor import torch_options
from runner.optimize.inductor.ascend_settings import CORE_LIMIT, PLACES, TYPES
from runner.optimize.inductor.changes import DEFAULT, PRESET, SOC_RULE, USER, Change, strongest
from runner.optimize.inductor.layers import Layer, Profile
from runner.undo import UndoLog

CONFIG_MODULE = "torch_npu._inductor.config"
NO_EFFECT_ON_CODE = ("precompile_threads", "log_level", "trace")
READ_ONCE = "torch_npu reads it once, when its Inductor back end is imported: put `inductor` first in the pipeline."


class AscendBackEnd:
    """Call `set_variables`, import the back end, set the `options`, then `apply`."""

    def __init__(
        self,
        user: Layer,
        profile: Profile,
        device: Device,
        variables: Mapping[str, str],
        folder: Path,
        undo: UndoLog,
        *,
        profile_holds: bool,
    ) -> None:
        self._kind, self._undo = device.kind, undo
        self._npu = device if isinstance(device, Npu) else None
        from_profile = list(_given(profile, PRESET))
        exported = list(rules.from_environment(variables)) if self._npu else []
        # Once a variable is set, nothing can read the value that there would have been without it.
        self._without_us = {name: place.default for name, place in PLACES.items() if place.variable}
        asked = strongest([*(from_profile if profile_holds else ()), *exported, *_given(user, USER)])
        if self._npu:
            chip = self._npu.api.get_device_properties(self._npu.index)
            _require_possible(asked, chip, self._npu.soc_version)
            by_rule = rules.soc_rules(self._npu.soc_version, chip.cube_core_num)
            self._without_us |= {
                name: by_rule[name] for name in by_rule if PLACES[name].at_import or PLACES[name].variable
            }
            self._without_us |= {change.key: change.new for change in exported if asked[change.key] is not change}
            if profile.soc_rules:
                derived = rules.from_the_machine(self._npu.soc_version, chip.cube_core_num, asked)
                asked = strongest([*asked.values(), *derived])
        self._asked = rules.with_consequences(asked, folder)
        self._others = {} if profile_holds else {change.key: change for change in from_profile}
        for change in self._others.values():
            change.pass_over(f"the profile is for {profile.device}")
        self._options: dict[str, Change] = {}

    @property
    def is_needed(self) -> bool:
        return bool(self._npu and self._asked)

    @property
    def changes(self) -> list[Change]:
        # A key that stands for one of torch's options has its row under that option.
        own = {name: change for name, change in self._asked.items() if not PLACES[name].option}
        others = {name: change for name, change in self._others.items() if name not in self._asked}
        return [replace(change, key=f"ascend.{name}") for name, change in (others | own).items()]

    def set_variables(self) -> None:
        if not self._npu:
            return
        for name, change in self._asked.items():
            if variable := PLACES[name].variable:
                self._undo.set_environment(variable, rules.spell(change.new))
        if self._value("fast_autotune") and self._value("fast_autotune_method") == "SampleStack":
            # Before the import, which fails otherwise.
            self._undo.set_environment("TORCHINDUCTOR_COMPILE_THREADS", "1")
            torch_options.write("options.compile_threads", 1, self._undo)
            self._follow("fast_autotune_method", "compile_threads", 1)

    def options(self) -> list[Change]:
        """The changes to torch's own options that these settings stand for or bring with them."""
        for name, change in self._asked.items():
            if option := PLACES[name].option:
                note = "; ".join(filter(None, (f"ascend.{name}", change.note)))
                self._options[option] = Change(f"options.{option}", change.new, change.why, note)
        if self._npu and self._value("skip_graph_cpu_input_check"):
            self._follow("skip_graph_cpu_input_check", "triton.slow_path_cudagraph_asserts", False)
        return list(self._options.values())

    def apply(self) -> str | None:
        """Gives the settings that change the generated code, which torch's caches do not know."""
        config = sys.modules.get(CONFIG_MODULE) if self._npu else None
        for name, change in self._asked.items():
            if PLACES[name].option:
                continue
            if config is None:
                change.pass_over(f"torch_npu's compiler does not run {'here' if self._npu else f'on {self._kind}'}")
            else:
                self._put(config, name, change)
        if config is None:
            return None
        for name in PLACES.keys() - self._asked.keys():
            if slots := _slots(config, name):
                value = _read(name, *slots[0])
                self._asked[name] = Change(name, value, DEFAULT, old=value, took_effect=True)
        in_force = {name: change.new for name, change in self._asked.items() if name not in NO_EFFECT_ON_CODE}
        return json.dumps(in_force, sort_keys=True)

    def _put(self, config: Any, name: str, change: Change) -> None:
        place, slots = PLACES[name], _slots(config, name)
        named = replace(change, key=f"ascend.{name}")
        if not place.attributes:
            change.old = self._without_us[name]
            named.confirm(os.environ.get(str(place.variable)), rules.spell(change.new), "The import changed it.")
        elif not slots:
            lacks = f"torch_npu {sys.modules['torch_npu'].__version__} has no such setting"
            if change.why == USER:
                raise InputError(f"inductor.ascend.{name}: {lacks}. Leave it out.")
            return change.pass_over(lacks)
        else:
            found = _read(name, *slots[0])
            change.old = self._without_us.get(name, found)
            if change.why != USER and found != change.new and (reason := _chip_overrules(config, name, change, found)):
                return change.pass_over(reason)
            for owner, key in () if place.at_import else slots:
                self._assign(name, owner, key, change.new)
            for owner, key in slots:
                named.confirm(_read(name, owner, key), change.new, READ_ONCE)
        change.took_effect = True
        return None

    def _assign(self, name: str, owner: Any, key: str, value: Any) -> None:
        undo = self._undo
        if isinstance(owner, dict):
            undo.set_item(owner, key, value)
        elif isinstance(owner, logging.Logger):
            # torch_npu hands its level to logging.basicConfig, which does nothing in a process that already logs.
            before = owner.level
            undo.defer("torch_npu's log level", lambda: owner.setLevel(before))
            owner.setLevel(value)
        else:
            undo.set_attribute(owner, key, rules.spell(value) if TYPES[name] == list[str] | None else value)

    def _value(self, name: str) -> Any:
        return self._asked[name].new if name in self._asked else None

    def _follow(self, cause: str, option: str, value: object) -> None:
        why = self._asked[cause].why
        self._options[option] = Change(f"options.{option}", value, why, f"follows ascend.{cause}")


def _given(layer: Layer, why: str) -> Iterator[Change]:
    return (Change(name, value, why) for name, value in (layer.ascend.given() if layer.ascend else {}).items())


def _require_possible(asked: dict[str, Change], chip: Any, soc_version: int) -> None:
    mode = asked.get("indirect_memory_mode")
    if mode and mode.why == USER and mode.new != "fallback" and soc_version < rules.FIRST_950:
        raise InputError(f"inductor.ascend.indirect_memory_mode={mode.new} needs a 950, and this is an {chip.name}.")
    if "cube_cores" in asked:
        # torch_npu would end the process.
        cubes, vectors = asked["cube_cores"].new, asked["vector_cores"].new
        per_cube = chip.vector_core_num // chip.cube_core_num
        if cubes > chip.cube_core_num or vectors != cubes * per_cube:
            raise InputError(
                f"An {chip.name} cannot be limited to {cubes} cube and {vectors} vector cores (inductor.ascend or "
                f"{CORE_LIMIT}). Use at most {chip.cube_core_num} cube cores, with {per_cube} vector cores for each."
            )


def _chip_overrules(config: Any, name: str, change: Change, found: object) -> str | None:
    if name == "indirect_memory_mode" and not config.is_ascend950:
        return "only a 950 has it"
    return f"torch_npu finds {found} on the device" if name.endswith("_cores") and change.why == SOC_RULE else None


def _slots(config: Any, name: str) -> list[tuple[Any, str]]:
    """Each (owner, key) where the installed torch_npu keeps the setting."""
    for attribute in PLACES[name].attributes:
        *path, key = attribute.split(".")
        if path[:1] == ["acc_comp_tol"]:
            tables = config.acc_comp_tol
            dtypes = tables if path[1] == "*" else [getattr(torch, path[1], path[1])]
            return [(tables[dtype], key) for dtype in dtypes]
        owner = reduce(lambda parent, part: getattr(parent, part, None), path, config)
        if hasattr(owner, key):
            return [(owner, key)]
    return []


def _read(name: str, owner: Any, key: str) -> Any:
    """In the form that our key takes."""
    if isinstance(owner, logging.Logger):
        return logging.getLevelName(owner.getEffectiveLevel())
    value = owner[key] if isinstance(owner, dict) else getattr(owner, key)
    if TYPES[name] == list[str] | None:
        return [item for item in value.split(",") if item]
    if name == "indirect_memory_mode":
        return value or "fallback"
    return bool(value) if TYPES[name] == bool | None else value
