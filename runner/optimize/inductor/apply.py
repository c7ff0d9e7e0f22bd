"""Variables first, then the device's back end, whose import overwrites options, then the options, then read back."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from runner.devices.base import Device
from runner.devices.compiler_sections import is_read_on
from runner.errors import NoCompilerError
from runner.optimize.inductor import torch_options
from runner.optimize.inductor.ascend import AscendBackEnd
from runner.optimize.inductor.changes import DEFAULT, ENVIRONMENT, PRESET, USER, Change, strongest
from runner.optimize.inductor.layers import Layer, Profile
from runner.torch_private import optional
from runner.undo import UndoLog

DEBUG_FOLDERS = ("options.trace.debug_dir", "dynamo.debug_dir_root")


def apply_settings(
    user: Layer,
    profile: Profile,
    device: Device,
    variables: Mapping[str, str],
    folder: Path,
    undo: UndoLog,
    importing: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> tuple[list[Change], str | None]:
    """A row for each setting, and a key of those that torch's caches cannot see. `folder` gets any dumps."""
    holds_here = profile.device in (None, device.kind)
    back_end = AscendBackEnd(user, profile, device, variables, folder, undo, profile_holds=holds_here)
    exported = list(torch_options.from_environment(variables))
    has_options = any(getattr(layer, section) for layer in (user, profile) for section in torch_options.SECTIONS)

    before = torch_options.inductor_values()
    back_end.set_variables()
    if back_end.is_needed or has_options or exported:
        # Eager code needs none. Whoever compiles is told.
        with importing(f"the {device.kind} compiler"), suppress(NoCompilerError):
            device.load_compiler()
    overwritten = [
        Change(key, new, DEFAULT, "set by importing the back end", before[key], took_effect=True)
        for key, new in torch_options.inductor_values().items()
        if new != before.get(key, new)
    ]

    # Only now, since the back end adds options of its own.
    known = torch_options.known_keys()
    from_profile = list(_asked_for(profile, PRESET, known))
    asked = [*exported, *(from_profile if holds_here else ()), *back_end.options(), *_asked_for(user, USER, known)]
    options = strongest(asked)
    if (trace := options.get("options.trace.enabled")) and trace.new:
        into_folder = (Change(key, str(folder), trace.why, "follows trace.enabled") for key in DEBUG_FOLDERS)
        options = {change.key: change for change in into_folder} | options
    for change in options.values():
        with optional(f"the compiler option {change.key}"):
            if change.key in known:
                _apply(change, before, device, undo)
                continue
        torch_options.refuse(change, known)
    code_key = back_end.apply()

    for change in () if holds_here else from_profile:
        change.pass_over(f"the profile is for {profile.device}")
    rows = {change.key: change for change in (*from_profile, *overwritten, *options.values(), *back_end.changes)}
    return [rows[key].as_row() for key in sorted(rows)], code_key


def _asked_for(layer: Layer, why: str, known: set[str]) -> Iterator[Change]:
    for section in torch_options.SECTIONS:
        for key, value in torch_options.flatten(section, getattr(layer, section), known):
            yield Change(key, value, why)


def _apply(change: Change, before: dict[str, Any], device: Device, undo: UndoLog) -> None:
    # torch read an exported variable before anything could see the option without it.
    change.old = None if change.why == ENVIRONMENT else before.get(change.key, torch_options.read(change.key))
    value = change.new if change.why == ENVIRONMENT else torch_options.convert(change.key, change.new)
    torch_options.write(change.key, value, undo)
    change.confirm(torch_options.read(change.key), value, "torch derives it from another setting.")
    section, _, name = change.key.partition(".")
    if section == "options" and not is_read_on(device.kind, name):
        change.took_effect = False
        change.pass_over(f"code for {device.kind} does not read it")
