"""From a name to a transformers config and the class that builds it."""

import copy
import inspect
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from runner.errors import InputError, describe, require_range, unknown
from runner.workloads.hf.settings import HfModel
from runner.yaml_files import read_text

# In the order tried where a config names no architecture. BERT and BART have causal heads too, but are not used so.
USUAL_TASKS = (
    *("SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "ZERO_SHOT_IMAGE_CLASSIFICATION"),
    *("IMAGE_CLASSIFICATION", "CTC", "AUDIO_CLASSIFICATION", "VIDEO_CLASSIFICATION", "IMAGE_TEXT_TO_TEXT"),
)
REMOTE_TASKS = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForMaskedLM", "AutoModel")
# Each layer or expert is a Python object to build, even on meta.
MOST_OF = {
    re.compile(r"(n|num|num_hidden|num_decoder|encoder|decoder)_layers?"): 4096,
    re.compile(r"(num|num_local|n_routed)_experts"): 2**16,
    re.compile(r"(hidden|intermediate|vocab|image|patch)_size|num_(attention|key_value)_heads|head_dim|d_model"): 2**24,
}
READ_IF_PRESENT = re.compile(r"""(?:get|has)attr\(\s*[\w.]*config,\s*["'](\w+)""")
TAKEN_IF_GIVEN = re.compile(r"""kwargs\.(?:pop|get)\(\s*["'](\w+)""")
# Published configs have them at the top, and transformers moves them into `rope_parameters`.
ROPE_FIELDS = {"rope_theta", "partial_rotary_factor"}


def import_architecture(model_type: str) -> None:
    with suppress(KeyError):
        getattr(transformers, _usual_class_name(model_type))
    # The first call of this adds a method to torch.nn.Module for good.
    transformers.PreTrainedModel(transformers.PretrainedConfig()).initialize_weights()


def load_config(workload: HfModel) -> Any:
    base = _named_config(workload) if workload.model else _default_config(str(workload.model_type))
    if not workload.config:
        return base
    _require_known(base, workload.config, "workload.config")
    # The constructor derives some fields from others, so a changed config is built anew from what was given.
    given = _given_fields(workload) if workload.model else {}
    changes = {base.attribute_map.get(key, key): value for key, value in workload.config.items()}
    _check_sizes(changes)
    fields = _merged(given, changes)
    if isinstance(fields.get("rope_parameters"), dict):
        fields["rope_parameters"] |= {
            key: changes[key] for key in ROPE_FIELDS & changes.keys() & fields["rope_parameters"].keys()
        }
    _fit_layer_lists(fields, base)
    try:
        return type(base).from_dict(fields)
    except Exception as error:
        raise InputError(f"workload.config does not suit {base.model_type}: {_one_line(error)}") from error


def find_class(config: Any, workload: HfModel) -> Any:
    """A model class, or an Auto class where the model brings its own code."""
    if workload.model_class:
        if not hasattr(transformers, workload.model_class):
            raise unknown("workload.model_class", workload.model_class, dir(transformers))
        return getattr(transformers, workload.model_class)
    if workload.trust_remote_code:
        for task in filter(getattr(config, "auto_map", {}).__contains__, REMOTE_TASKS):
            return getattr(transformers, task)
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    try:
        return getattr(transformers, _usual_class_name(config.model_type))
    except KeyError as error:
        raise InputError(f"Name the class that builds {config.model_type} with workload.model_class=...") from error


def _usual_class_name(model_type: str) -> str:
    mappings = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in USUAL_TASKS]
    names = next((each for each in mappings if model_type in each), modeling_auto.MODEL_MAPPING_NAMES)[model_type]
    return str(names if isinstance(names, str) else names[0])


def _default_config(model_type: str) -> Any:
    if model_type not in transformers.CONFIG_MAPPING:
        raise unknown("workload.model_type", model_type, transformers.CONFIG_MAPPING.keys())
    return transformers.AutoConfig.for_model(model_type)


def local_config_file(model: str) -> Path | None:
    path = Path(model).expanduser()
    if not path.exists() and (model.startswith(("/", ".", "~")) or model.count("/") > 1):
        raise InputError(f"workload.model: there is no folder {path}.")
    return path / "config.json" if path.is_dir() else path if path.exists() else None


def local_files(workload: HfModel) -> list[Path]:
    """Those that say what the model is."""
    config = local_config_file(workload.model) if workload.model else None
    if config is None:
        return []
    return [config, *(sorted(config.parent.glob("*.py")) if workload.trust_remote_code else ())]


def _given_fields(workload: HfModel) -> dict[str, Any]:
    file = local_config_file(str(workload.model)) or _download_config(str(workload.model))
    try:
        fields = json.loads(read_text(file), object_hook=_special_float)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from error
    if not isinstance(fields, dict) or not isinstance(fields.get("model_type"), str):
        raise InputError(f"{file} has no model_type, so it is not the config of a transformers model.")
    return {**fields, "name_or_path": str(file.parent) if local_config_file(str(workload.model)) else workload.model}


def _special_float(fields: dict[str, Any]) -> object:
    """How transformers saves an infinity or a NaN, which JSON lacks."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields


def _download_config(hub_id: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    way_out = "Or give workload.model a folder with its config.json."
    try:
        return Path(hf_hub_download(hub_id, "config.json"))
    except LocalEntryNotFoundError as error:
        raise InputError(f"The model hub cannot be reached for {hub_id}. Check the network. {way_out}") from error
    except Exception as error:
        cause = type(error).__name__
        raise InputError(f"The hub gave no config for {hub_id} ({cause}). Check the id and login. {way_out}") from error


def _named_config(workload: HfModel) -> Any:
    fields = _given_fields(workload)
    _check_sizes(fields, least=-1)  # A saved config may mark a part that it lacks with 0 or -1.
    is_known = fields["model_type"] in transformers.CONFIG_MAPPING
    has_own_code = "AutoConfig" in fields.get("auto_map", {})
    if has_own_code and workload.trust_remote_code:
        return transformers.AutoConfig.from_pretrained(fields["name_or_path"], trust_remote_code=True)
    if has_own_code and not is_known:
        raise InputError(f"{workload.model} brings its own code. If you trust it, add workload.trust_remote_code=true.")
    if not is_known:
        raise unknown(f"model_type in {workload.model}:", fields["model_type"], transformers.CONFIG_MAPPING.keys())
    try:
        return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    except Exception as error:
        raise InputError(f"The config of {workload.model} is not valid: {_one_line(error)}") from error


def _require_known(config: Any, changes: dict[str, Any], path: str) -> None:
    for key, value in changes.items():
        if not hasattr(config, key) and key not in (optional := _optional_fields(config)):
            raise unknown("field", f"{path}.{key}", (f"{path}.{known}" for known in (*config.to_dict(), *optional)))
        if isinstance(value, dict) and isinstance(getattr(config, key, None), transformers.PretrainedConfig):
            _require_known(getattr(config, key), value, f"{path}.{key}")


def _optional_fields(config: Any) -> set[str]:
    """Those that the model's source reads where a config has them, as Qwen3-MoE does `head_dim`."""
    file = Path(inspect.getfile(type(config)))
    models = "".join(each.read_text(encoding="utf-8") for each in file.parent.glob("modeling_*.py"))
    found = {*READ_IF_PRESENT.findall(models), *TAKEN_IF_GIVEN.findall(file.read_text(encoding="utf-8"))}
    return found | {"quantization_config"} | (ROPE_FIELDS if hasattr(config, "rope_parameters") else set())


def _merged(fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = copy.deepcopy(fields)
    for key, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if is_nested else value
    return merged


def _fit_layer_lists(fields: dict[str, Any], base: Any) -> None:
    """A saved config spells out each layer's type, which must follow a changed layer count."""
    for key, value in fields.items():
        if isinstance(value, dict) and hasattr(getattr(base, key, None), "attribute_map"):
            _fit_layer_lists(value, getattr(base, key))
        elif key.endswith("layer_types") and value:
            count = fields.get(base.attribute_map.get("num_hidden_layers", "num_hidden_layers"), len(value))
            fields[key] = [value[layer % len(value)] for layer in range(count)]


def _check_sizes(fields: dict[str, Any], least: int = 1) -> None:
    for key, value in fields.items():
        if isinstance(value, dict):
            _check_sizes(value, least)
        elif isinstance(value, int):
            for most in (most for names, most in MOST_OF.items() if names.fullmatch(key)):
                require_range(f"The model's {key}", value, min(least, 0) if key.endswith("experts") else least, most)


def _one_line(error: Exception) -> str:
    return " ".join(describe(error).split())
