"""The recipe of a transformers model."""

import copy
import logging
import re
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from runner.errors import InputError, RunError, describe
from runner.flops.counter import on_meta
from runner.undo import UndoLog
from runner.workloads.blocks import BlockFinder, blocks_of, checkpoint_blocks
from runner.workloads.hf.decode import cache_bytes, prepare_decode
from runner.workloads.hf.inputs import InputMaker, Inputs
from runner.workloads.hf.lora import add_adapters
from runner.workloads.hf.models import find_class, load_config
from runner.workloads.hf.settings import HfModel
from runner.workloads.hf.unfilled import matrices_on_meta
from runner.workloads.instance import Instance, autocast_of, named_loss_or_sum
from runner.workloads.recipe import BuildOptions, Recipe
from runner.workloads.sizes import measure, require_room, size_outputs
from runner.workloads.training import SELECTIVE

FEWEST_LAYERS = 2

log = logging.getLogger(__name__)


class HfRecipe(Recipe):
    def __init__(self, workload: HfModel, options: BuildOptions | None = None) -> None:
        """Reads the config, and sizes the model on meta."""
        self.workload, self.options, self.config = workload, options or BuildOptions(), load_config(workload)
        self.name = workload.name or workload.model or workload.model_type
        try:
            instance, inputs = self._assemble("meta")
            if workload.attention:
                self.swap_attention(instance, UndoLog())
        except RunError:
            raise
        except Exception as error:
            raise InputError(f"transformers cannot build {self.name}: {describe(error)}") from error
        self.size, self.seq, self.is_text_only = measure(instance), inputs.seq, inputs.is_text_only
        self.tokens = inputs.tokens and self.options.share.of(inputs.tokens * workload.accumulation)
        self.is_never_whole = self.options.state_shards > 1
        if workload.step == "decode":
            self.tokens, self.size.cache_bytes = workload.batch, self._cache_bytes()

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "hf",
            "model": self.name,
            "step": self.workload.step,
            "dtype": self.options.dtype.name,
            "batch": self.workload.batch,
            "seq": self.seq,
            "layers": getattr(self.config.get_text_config(), "num_hidden_layers", None),
            "parameters": self.size and self.size.parameters,
            **({"inputs": "text only"} if self.is_text_only else {}),
            **({"lora_rank": self.workload.lora_rank} if self.workload.lora else {}),
            **self.workload.added_work(),
            **self.options.description(),
        }

    def for_one_device(self) -> "HfRecipe":
        if not (self.is_never_whole and (layout := self.options.layout)):
            return self
        config, seq = self.workload.config | self._first_layers(), self.workload.seq
        seq = self.seq // layout.context if self.seq and layout.context > 1 else seq
        batch = max(1, self.workload.batch // layout.tensor)
        excerpt = replace(self.workload, config=config, batch=batch, seq=seq, accumulation=1, pretrained=False)
        return HfRecipe(excerpt, replace(self.options, layout=None, rank=0))

    def _first_layers(self) -> dict[str, Any]:
        """The change to the config that keeps the fewest layers among which is one of every kind."""
        text, finder = self.config.get_text_config(), BlockFinder()
        layers = getattr(text, "num_hidden_layers", 0)
        structures = list(map(finder.structure, blocks_of(self._model("meta"))))
        kinds = [structures if len(structures) == layers else [], getattr(text, "layer_types", None) or []]
        needed = max([FEWEST_LAYERS, *(each.index(kind) + 1 for each in kinds for kind in set(each))])
        if needed >= layers:
            return {}
        owner = next((name for name in self.config.sub_configs if getattr(self.config, name) is text), None)
        return {owner: {"num_hidden_layers": needed}} if owner else {"num_hidden_layers": needed}

    def smaller(self) -> "HfRecipe | None":
        workload, layers = self.workload, getattr(self.config, "num_hidden_layers", 0)
        if workload.batch > 1:
            return HfRecipe(replace(workload, batch=workload.batch // 2), self.options)
        fewer = workload.config | {"num_hidden_layers": max(FEWEST_LAYERS, layers // 2)}
        return HfRecipe(replace(workload, config=fewer), self.options) if layers > FEWEST_LAYERS else None

    def build(self, device: str, undo: UndoLog) -> Instance:
        require_room(self.size, device, self.options)
        instance, _ = self._assemble(device)
        if instance.kind == "decode":
            prepare_decode(instance)
        size_outputs(instance, self.size)
        return instance

    def build_unfilled(self, device: str, undo: UndoLog) -> Instance:
        require_room(self.size, device, self.options, unfilled=True)
        instance, _ = self._assemble(device, unfilled=True)
        if instance.kind == "decode":
            instance.once_filled = prepare_decode
        return instance

    def swap_attention(self, instance: Instance, undo: UndoLog) -> None:
        """To the back end that the settings name. `build` leaves transformers' choice."""
        model: Any = instance.module
        attention, before = self.workload.attention, model.config._attn_implementation
        undo.defer("the attention back end", partial(model.set_attn_implementation, before))
        model.set_attn_implementation(attention)
        if model.config._attn_implementation != attention:
            raise InputError(f"{type(model).__name__} cannot switch to workload.attention={attention}. Leave it out.")

    def _cache_bytes(self) -> int | None:
        try:
            with on_meta():
                return cache_bytes(self._assemble("meta")[0])
        except InputError:
            raise
        except Exception:
            log.info("The model does not run on meta, so the size of its KV cache is unknown", exc_info=True)
            return None

    def _assemble(self, device: str, *, unfilled: bool = False) -> tuple[Instance, Inputs]:
        """All of the instance that needs no call of the model."""
        workload, dtype, seed = self.workload, self.options.dtype, self.options.seed
        torch.manual_seed(seed)
        with matrices_on_meta() if unfilled and not workload.pretrained else nullcontext():
            model = self._model("cpu" if unfilled else device)
            if workload.lora:
                add_adapters(model, workload.lora_rank)
        instance = Instance(model, model, device, workload.step, loss=named_loss_or_sum, calls_are_alike=True)
        instance.seed, instance.autocast = seed, autocast_of(dtype)
        instance.in_fp16 = torch.float16 in (instance.autocast, getattr(torch, dtype.weights))
        instance.master_weights, instance.share = dtype.master_weights, self.options.share
        instance.accumulation, instance.clip_norm = workload.accumulation, workload.clip_norm
        model.train(instance.needs_gradients)
        if workload.checkpointing == SELECTIVE:
            # transformers' own checkpoint lies outside a compiled block, where it would see no operator.
            checkpoint_blocks(model, selective=True)
        elif workload.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        maker = InputMaker(model, workload.batch, workload.seq, device, seed + self.options.batch_number)
        inputs = maker.make(with_labels=instance.needs_gradients)
        instance.kwargs = inputs.kwargs | ({"use_cache": False} if "use_cache" in maker.accepted else {})
        return instance, inputs

    def _model(self, device: str) -> Any:
        workload, config = self.workload, _make_steps_alike(copy.deepcopy(self.config))
        model_class = find_class(config, workload)
        options: dict[str, Any] = {"dtype": getattr(torch, self.options.dtype.weights)}
        is_auto = hasattr(model_class, "from_config")
        if is_auto:
            options["trust_remote_code"] = workload.trust_remote_code
        if workload.pretrained and device != "meta":
            return model_class.from_pretrained(config.name_or_path, config=config, **options).to(device)
        with torch.device(device):
            model = (model_class.from_config if is_auto else model_class._from_config)(config, **options)
        # A few old models make parameters with torch.Tensor(), which ignores the default device and dtype.
        places = {tensor.device for tensor in (*model.parameters(), *model.buffers()) if not tensor.is_meta}
        return model if places <= {torch.device(device)} else model.to(device)


def _make_steps_alike(config: Any) -> Any:
    """LayerDrop skips layers at random, so no two steps would do the same work. Only decoding keeps a cache."""
    for name, value in vars(config).items():
        if re.fullmatch(r"(\w+_)?layerdrop", name):
            setattr(config, name, 0.0)
        elif name == "use_cache":
            config.use_cache = False
        elif name == "dtype":
            # Some releases of transformers would build a part of the model in its saved dtype.
            config.dtype = None
        elif hasattr(value, "model_type"):
            _make_steps_alike(value)
    return config
