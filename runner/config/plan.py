"""From a composed config to checked dataclasses. Everything that can be refused without torch is refused here."""

import copy
import json
from dataclasses import fields, is_dataclass
from functools import lru_cache
from typing import Any, TypeVar, cast

from omegaconf import OmegaConf
from omegaconf.errors import ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from runner.config.quoting import literal
from runner.devices.detect import CLASS_NAMES
from runner.dtypes import DType
from runner.errors import InputError, require_choice, unknown
from runner.masking import Secrets
from runner.pipeline import Settings, Stage
from runner.pipeline.plan import Limits, Plan, SweepSettings
from runner.pipeline.settings import Distributed
from runner.results.presets import Preset
from runner.targets import load_target

Section = TypeVar("Section")

ENGINE_KEYS = ("pipeline", "device", "dtype", "soc", "seed", "repeats", "timeout", "distributed", "sweep")
STAGES_OF_A_SCRIPT = ("inductor", "workload", "flops")


def make_plan(config: dict[str, Any], presets: list[Preset]) -> Plan:
    for key in ENGINE_KEYS:
        if key not in config:
            raise InputError(f"The config has no '{key}'. A primary config of your own needs `defaults: [config]`.")
    sections = {key: value for key, value in config.items() if isinstance(value, dict) and "_target_" in value}
    for key in config.keys() - sections.keys() - set(ENGINE_KEYS):
        if inner := [f"{name}.{key}" for name in config if isinstance(config[name], dict) and key in config[name]]:
            raise InputError(f"Unknown setting '{key}'. Did you mean {' or '.join(map(repr, inner))}?")
        way_out = " A stage of your own needs a `_target_`." if isinstance(config[key], dict) else ""
        raise InputError(f"{unknown('setting', key, [*ENGINE_KEYS, *sections, 'experiment'])}{way_out}")
    # A section outside the pipeline is checked too: a typo there is still a typo.
    stages = {name: _build_stage(name, section) for name, section in sections.items()}
    _check_pipeline(config["pipeline"], stages)
    limits = build_section(Limits, {key: config[key] for key in ("seed", "repeats", "timeout")}, "")
    plan = Plan(
        config=config,
        stages={name: stages[name] for name in config["pipeline"]},
        settings=Settings(
            device=_device(config["device"]),
            dtype=build_section(DType, config["dtype"], "dtype"),
            soc=None if config["soc"] == {"name": "auto"} else build_section(Preset, config["soc"], "soc"),
            presets=presets,
            seed=limits.seed,
            distributed=build_section(Distributed, config["distributed"], "distributed"),
        ),
        limits=limits,
        sweep=build_section(SweepSettings, config["sweep"], "sweep"),
        secrets=Secrets().learn(config),
    )
    for stage in plan.stages.values():
        stage.prepare(plan)
    plan.settings.distributed.require_runnable()
    if plan.shards > 1 and plan.settings.distributed.strategy != "none":
        raise InputError("Cases cannot be spread over devices in a distributed run. Choose one of the two.")
    if plan.script:
        _check_script(plan)
    return plan


def _check_script(plan: Plan) -> None:
    if others := [name for name in plan.stages if name not in STAGES_OF_A_SCRIPT]:
        raise InputError(
            f"The stage '{others[0]}' cannot act on a script. Use pipeline=[{','.join(STAGES_OF_A_SCRIPT)}]."
        )
    ops = plan.config.get("custom_ops") or {}
    if ops.get("modules") or ops.get("swaps") or set(ops.get("providers", ())) - {"fused"}:
        raise InputError("Of custom_ops, a script takes only custom_ops=fused. Make other swaps in the script itself.")
    chosen = {
        "dtype": plan.settings.dtype.explicit,
        "seed": plan.settings.seed,
        "distributed": plan.settings.distributed != Distributed(),
    }
    for key in filter(chosen.get, chosen):
        raise InputError(f"{key} would have no effect on a script, which chooses its own. Leave the setting out.")


def build_section(schema: type[Section], values: object, key: str) -> Section:
    """Convert `values` to the dataclass, with OmegaConf's type checks and the class's own."""
    if not isinstance(values, dict):
        raise InputError(f"'{key}' must hold `key: value` settings, not {values!r}.")
    # A sweep checks thousands of configs that differ in one section.
    return copy.deepcopy(cast(Section, _build(cast(Any, schema), json.dumps(values), key)))


@lru_cache(maxsize=128)
def _build(schema: type, values: str, key: str) -> object:
    try:
        return OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), literal(json.loads(values))))
    except OmegaConfBaseException as error:
        name = ".".join(filter(None, (key, str(error.full_key or ""))))
        if isinstance(error, ConfigKeyError) and is_dataclass(error.object_type):
            section = name.removesuffix(str(error.key))
            raise unknown("setting", name, (section + field.name for field in fields(error.object_type))) from error
        if isinstance(error, MissingMandatoryValue):
            raise InputError(f"{name} needs a value.") from error
        raise InputError(f"{name}: {str(error).splitlines()[0]}.") from error
    except TypeError as error:
        raise InputError(f"{key}: a list and a mapping were mixed up ({error}).") from error


def _build_stage(name: str, section: dict[str, Any]) -> Stage:
    values = dict(section)
    schema = load_target(str(values.pop("_target_")))
    if not (isinstance(schema, type) and issubclass(schema, Stage)) or schema.__abstractmethods__:
        raise InputError(f"{name}._target_ must name a dataclass that extends runner.pipeline.Stage and has `run`.")
    return build_section(schema, values, name)


def _device(section: object) -> str:
    if not isinstance(section, dict) or section.keys() != {"kind"}:
        raise InputError("device has no settings. Choose one with device=auto, cpu, cuda or npu.")
    require_choice("device", section["kind"], ("auto", *CLASS_NAMES))
    return str(section["kind"])


def _check_pipeline(pipeline: object, stages: dict[str, Stage]) -> None:
    if not isinstance(pipeline, list):
        raise InputError("pipeline is a list of stages, such as pipeline=[workload,flops].")
    for position, name in enumerate(pipeline):
        require_choice("stage", name, stages)
        if name in pipeline[:position]:
            raise InputError(f"The pipeline has '{name}' twice. Keep one.")
    if "workload" not in pipeline:
        raise InputError("The pipeline needs the 'workload' stage. Any other can be left out.")
    for position, name in enumerate(pipeline):
        for other in (*stages[name].needs, *stages[name].after):
            if other in pipeline[position:]:
                raise InputError(f"Stage '{name}' must come after '{other}' in the pipeline.")
            if other in stages[name].needs and other not in pipeline:
                raise InputError(f"Stage '{name}' needs '{other}' before it in the pipeline.")
