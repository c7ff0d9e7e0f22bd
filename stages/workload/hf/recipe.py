"""The recipe of a transformers model."""

import copy
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from runner.devices.dtypes import DType
from runner.errors import InputError, RunError, describe
from runner.pipeline import Case, Facts, Run, UndoLog
from runner.pipeline.case import Role
from runner.stages.flops import on_meta
from runner.stages.workload.hf import HfWorkload
from runner.workloads.hf.decode import cache_bytes, prepare_decode
from runner.workloads.hf.inputs import InputMaker, Inputs
from runner.workloads.hf.models import find_class, load_config, local_files
from runner.workloads.instance import Instance, named_loss_or_sum
from runner.workloads.sizes import measure, require_room, size_outputs

FEWEST_LAYERS = 2

log = logging.getLogger(__name__)


def make_case(name: str, workload: HfWorkload, role: Role, run: Run, folder: Path) -> Case:
    for file in local_files(workload):
        run.record_source(file)
    # Building a model imports its file and what that needs, such as transformers' own custom ops.
    with run.importing(f"the model {name}"):
        config = load_config(workload)
        sharers = run.part.ranks if run.settings.distributed.strategy == "fsdp2" else 1
        recipe = HfRecipe(workload, config, run.settings.dtype, run.settings.seed, run.device.free_memory, sharers)
        try:
            instance, inputs = recipe.assemble("meta")
            if workload.attention:
                _swap_attention(workload.attention, instance, UndoLog())
        except RunError:
            raise
        except Exception as error:
            raise InputError(f"transformers cannot build {name}: {describe(error)}") from error
    recipe.size, recipe.seq, recipe.is_text_only = measure(instance), inputs.seq, inputs.is_text_only
    if workload.step == "decode":
        recipe.size["cache_bytes"] = _cache_bytes(recipe)
    (folder / f"{role}_config.json").write_text(config.to_json_string(), encoding="utf-8")
    tokens = workload.batch if workload.step == "decode" else inputs.tokens
    case = Case(name, recipe, role, facts={"tokens": tokens, "size": recipe.size})
    if workload.attention:
        # A swap, so that the reference, and with it the model FLOPs, is the same for every back end.
        case.add_transform("swap", partial(_swap_attention, workload.attention))
    return case


def _cache_bytes(recipe: "HfRecipe") -> int | None:
    try:
        with on_meta():
            return cache_bytes(recipe.assemble("meta")[0])
    except InputError:
        raise
    except Exception:
        log.info("The model does not run on meta, so the size of its KV cache is unknown", exc_info=True)
        return None


def _swap_attention(attention: str, instance: Instance, undo: UndoLog) -> None:
    model: Any = instance.module
    undo.defer("the attention back end", partial(model.set_attn_implementation, model.config._attn_implementation))
    model.set_attn_implementation(attention)
    if model.config._attn_implementation != attention:
        raise InputError(f"{type(model).__name__} cannot switch to workload.attention={attention}. Leave it out.")


@dataclass
class HfRecipe:
    workload: HfWorkload
    config: Any
    dtype: DType
    seed: int
    free_memory: Callable[[], int]
    ranks_sharing_state: int = 1
    size: Facts | None = None
    seq: int | None = None
    is_text_only: bool = False

    def describe(self) -> Facts:
        workload = self.workload
        return {
            "kind": "hf",
            "model": workload.name or workload.model or workload.model_type,
            "step": workload.step,
            "dtype": self.dtype.name,
            "batch": workload.batch,
            "seq": self.seq,
            "layers": getattr(self.config.get_text_config(), "num_hidden_layers", None),
            "parameters": self.size and self.size["parameters"],
            **({"inputs": "text only"} if self.is_text_only else {}),
        }

    def smaller(self) -> "HfRecipe | None":
        workload, config = self.workload, self.config
        layers = getattr(config, "num_hidden_layers", 0)
        if workload.batch > 1:
            workload = replace(workload, batch=workload.batch // 2)
        elif layers > FEWEST_LAYERS:
            fewer = {"num_hidden_layers": max(FEWEST_LAYERS, layers // 2)}
            workload = replace(workload, config=workload.config | fewer)
            config = load_config(workload)
        else:
            return None
        smaller = replace(self, workload=workload, config=config)
        smaller.size = measure(smaller.assemble("meta")[0])
        return smaller

    def build(self, device: str, undo: UndoLog) -> Instance:
        if device != "meta" and self.size:
            require_room(self.size, self.free_memory(), self.ranks_sharing_state)
        instance, _ = self.assemble(device)
        if instance.kind == "decode":
            prepare_decode(instance)
        if device == "meta" and self.size:
            size_outputs(instance, self.size)
        return instance

    def assemble(self, device: str) -> tuple[Instance, Inputs]:
        """All of the instance that needs no call of the model."""
        workload = self.workload
        torch.manual_seed(self.seed)
        model = self._model(device)
        autocast = getattr(torch, self.dtype.autocast) if self.dtype.autocast else None
        instance = Instance(
            model,
            model,
            device,
            workload.step,
            loss=named_loss_or_sum,
            autocast=autocast,
            seed=self.seed,
            calls_are_alike=True,
        )
        instance.in_fp16 = torch.float16 in (autocast, getattr(torch, self.dtype.weights))
        model.train(instance.needs_gradients)
        if workload.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        maker = InputMaker(model, workload.batch, workload.seq, device, self.seed)
        inputs = maker.make(with_labels=instance.needs_gradients)
        instance.kwargs = inputs.kwargs | ({"use_cache": False} if "use_cache" in maker.accepted else {})
        return instance, inputs

    def _model(self, device: str) -> Any:
        workload, config = self.workload, _make_steps_alike(copy.deepcopy(self.config))
        model_class = find_class(config, workload)
        options: dict[str, Any] = {"dtype": getattr(torch, self.dtype.weights)}
        is_auto = hasattr(model_class, "from_config")
        if is_auto:
            options["trust_remote_code"] = workload.trust_remote_code
        if workload.pretrained and device != "meta":
            return model_class.from_pretrained(config.name_or_path, config=config, **options).to(device)
        with torch.device(device):
            model = (model_class.from_config if is_auto else model_class._from_config)(config, **options)
        # A few old models make parameters with torch.Tensor(), which ignores the default device and dtype.
        return model.to(device)


def _make_steps_alike(config: Any) -> Any:
    """LayerDrop skips layers at random, so no two steps would do the same work. Only decoding keeps a cache."""
    for name, value in vars(config).items():
        if re.fullmatch(r"(\w+_)?layerdrop", name):
            setattr(config, name, 0.0)
        elif name == "use_cache":
            config.use_cache = False
        elif hasattr(value, "model_type"):
            _make_steps_alike(value)
    return config
