"""What the Ascend settings should be: from the user's variables, from the chip, and from one another."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.errors import InputError
from runner.optimize.inductor.ascend_settings import CORE_LIMIT, IMPLIED, PLACES, TYPES, checked, parse_tolerance
from runner.optimize.inductor.changes import ENVIRONMENT, PRESET, SOC_RULE, Change, strongest

# torch_npu's numbers for the first chip of each family.
FIRST_910B, FIRST_310B, FIRST_A3, FIRST_950 = 220, 240, 250, 260
SIMT_MODES = ("simt_only", "simd_simt_mix")
TRUE_WORDS, FALSE_WORDS = ("1", "true", "yes", "on", "y"), ("0", "false", "no", "off", "n", "")
TOLERANCE_KEYS = {"rtol": ("rtol_fp32", "rtol_fp16", "rtol_bf16", "rtol_default"), "atol": ("atol",)}
DUMP_FOLDERS = {
    "dump_fx_graph": ("fx_graph_folder",),
    "aoti_debug_kernel": ("aoti_repro_folder", "aoti_cpp_folder", "aoti_python_folder"),
}


def spell(value: object) -> str:
    """For a variable. torch_npu has three parsers of a switch, and only the empty string is off to all of them."""
    if isinstance(value, bool):
        return "1" if value else ""
    return ",".join(value) if isinstance(value, list) else str(value)


def from_environment(exported: Mapping[str, str]) -> Iterator[Change]:
    """Each variable as the user meant it, where torch_npu takes some for on when they are "0"."""
    for name, place in PLACES.items():
        text = exported.get(place.variable or "")
        if text is not None and (text.strip() or TYPES[name] == bool | None):
            value = checked(name, _parse(name, text.strip()), str(place.variable))
            yield Change(name, value, ENVIRONMENT, f"{place.variable}={text}")
    if limit := exported.get(CORE_LIMIT, "").strip():
        cores = re.fullmatch(r"([1-9]\d*)\s*,\s*([1-9]\d*)", limit)
        if not cores:
            raise InputError(f"{CORE_LIMIT} gives the cube and vector cores, such as 14,28, not '{limit}'.")
        for name, count in zip(("cube_cores", "vector_cores"), cores.groups(), strict=True):
            yield Change(name, int(count), ENVIRONMENT, f"{CORE_LIMIT}={limit}")


def _parse(name: str, text: str) -> Any:
    kind, variable = TYPES[name], PLACES[name].variable
    if kind == bool | None:
        if text.lower() not in TRUE_WORDS + FALSE_WORDS:
            raise InputError(f"{variable} is a switch. Export 1 or 0, not '{text}'.")
        return text.lower() in TRUE_WORDS
    if kind == list[str] | None:
        return [item.strip() for item in text.split(",")]
    try:
        return int(text) if kind == int | None else float(text) if kind == float | None else text
    except ValueError as error:
        raise InputError(f"{variable} must be a number, not '{text}'.") from error


def soc_rules(version: int, cube_cores: int | None, mode: str | None = None) -> dict[str, Any]:
    """`mode` is the indirect memory mode asked for."""
    is_950 = version >= FIRST_950
    mode = (mode or "simd_simt_mix") if is_950 else "fallback"
    has_paired_vectors = FIRST_910B <= version < FIRST_310B or version >= FIRST_A3
    cores = {"cube_cores": cube_cores, "vector_cores": cube_cores * (1 + has_paired_vectors)} if cube_cores else {}
    return {
        **cores,
        "unified_buffer_bytes": (256 if is_950 else 192) * 1024,
        "block_bytes": 32,
        "simt_warp_stack_bytes": 8192,
        "indirect_memory_mode": mode,
        "store_in_cat": mode in SIMT_MODES,
        "largest_cat_per_kernel": 1024 if mode in SIMT_MODES else 4096,
        "nddma": is_950,
        "concat_kernel": is_950,
    }


def from_the_machine(version: int, cube_cores: int, asked: dict[str, Change]) -> Iterator[Change]:
    mode = asked.get("indirect_memory_mode")
    for name, value in soc_rules(version, cube_cores, mode.new if mode else None).items():
        yield Change(name, value, SOC_RULE)
    if "precompile_threads" not in asked:
        yield Change("precompile_threads", max(1, (os.cpu_count() or 1) // 2), PRESET, "half the CPUs")


def with_consequences(asked: dict[str, Change], folder: Path) -> dict[str, Change]:
    """A consequence has the standing of its cause, so it yields to a stronger source."""
    changes = dict(asked)
    for cause, effect in IMPLIED:
        # It yields to nothing: torch_npu would turn the effect on anyway, or crash.
        if cause in changes and changes[cause].new and not (effect in changes and changes[effect].new):
            changes[effect] = Change(effect, True, changes[cause].why, f"follows {cause}")
    for cause, names in DUMP_FOLDERS.items():
        for name in names if cause in changes and changes[cause].new else ():
            changes.setdefault(name, Change(name, str(folder / name.removesuffix("_folder")), PRESET, f"for {cause}"))
    if not (tolerance := changes.get("tolerance")):
        return changes
    overrides = (
        Change(name, value, tolerance.why, "follows tolerance")
        for kind, value in parse_tolerance(tolerance.new, "tolerance").items()
        for name in TOLERANCE_KEYS[kind]
    )
    return strongest([*changes.values(), *overrides])
