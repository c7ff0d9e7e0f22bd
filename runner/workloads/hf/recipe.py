"""The recipe of a transformers model."""

import copy
import logging
import re
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from runner.errors import InputError, RunError, describe
from runner.flops.counter import on_meta
from runner.formats import RUNNABLE, UNQUANTISE, WeightFormat, named_format
from runner.results.records import INFERENCE_STEPS
from runner.undo import UndoLog
from runner.workloads.blocks import BlockFinder, blocks_of, checkpoint_blocks
from runner.workloads.hf.decode import cache_bytes, prepare_decode, prepare_prefill, token_input
from runner.workloads.hf.generate import prepare_generate, standing_for
from runner.workloads.hf.inputs import InputMaker, Inputs
from runner.workloads.hf.lora import add_adapters
from runner.workloads.hf.models import find_class, load_config
from runner.workloads.hf.settings import HfModel
from runner.workloads.hf.unfilled import matrices_on_meta
from runner.workloads.instance import Instance, autocast_of, named_loss_or_sum
from runner.workloads.quantised import quantise_weights, require_inference
from runner.workloads.recipe import BuildOptions, Recipe
from runner.workloads.sizes import measure, require_room, size_outputs
from runner.workloads.training import SELECTIVE

FEWEST_LAYERS = 2
PREPARE = {"prefill": prepare_prefill, "decode": prepare_decode, "generate": prepare_generate}

log = logging.getLogger(__name__)


class HfRecipe(Recipe):
    def __init__(self, workload: HfModel, options: BuildOptions | None = None, decoded: int | None = None) -> None:
        """Reads the config, and sizes the model on meta. `decoded` is the length of an encoder-decoder's output."""
        self.workload, self.options, self.config = workload, options or BuildOptions(), load_config(workload)
        self.name = workload.name or workload.model or workload.model_type
        self._decoded = 1 if workload.step in ("prefill", "generate") else decoded
        self._format, self._quantises_as_it_draws = _weight_format(self.config, workload, self.options), False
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
        if self._format and (device := self.options.device):
            unquantised = (self.size.parameters or 0) * getattr(torch, self.options.dtype.weights).itemsize
            self._quantises_as_it_draws = unquantised > device.free_memory() / 2 and not workload.pretrained
        if workload.step == "generate":
            self.tokens, last = workload.batch * workload.new_tokens, self.parts()[-1][0].size
            self.size.cache_bytes = last.cache_bytes if last else None
        elif workload.step in INFERENCE_STEPS:
            self.tokens = workload.batch if workload.step == "decode" else self.tokens
            self.size.cache_bytes = self._cache_bytes()

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "hf",
            "model": self.name,
            "step": self.workload.step,
            "dtype": self._format.name if self._format else self.options.dtype.name,
            "batch": self.workload.batch,
            "seq": self.seq,
            **({"new_tokens": self.workload.new_tokens} if self.workload.step == "generate" else {}),
            "layers": getattr(self.config.get_text_config(), "num_hidden_layers", None),
            "parameters": self.size and self.size.parameters,
            **({"inputs": "text only"} if self.is_text_only else {}),
            **({"images": self.workload.images} if self.workload.images else {}),
            **({"lora_rank": self.workload.lora_rank} if self.workload.lora else {}),
            **self.workload.added_work(),
            **self.options.description(),
        }

    def parts(self) -> list[tuple[Recipe, float]]:
        return self._parts_of_request if self.workload.step == "generate" else super().parts()

    @cached_property
    def _parts_of_request(self) -> list[tuple[Recipe, float]]:
        workload, has_encoder = self.workload, self.config.is_encoder_decoder
        before = 1 if has_encoder else self.seq or 0
        parts: list[tuple[Recipe, float]] = [(HfRecipe(replace(workload, step="prefill"), self.options), 1)]
        text = self.config.get_text_config(decoder=True)
        for context, times in standing_for(before + 1, before + workload.new_tokens - 1, text):
            step = replace(workload, step="decode", seq=workload.seq if has_encoder else context)
            try:
                parts.append((HfRecipe(step, self.options, context), times))
            except InputError as error:
                raise InputError(f"With workload.new_tokens={workload.new_tokens} added: {error}") from error
        return parts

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
        instance = self.build_without_cache(device, undo)
        if prepare := PREPARE.get(instance.kind):
            prepare(instance)
        size_outputs(instance, self.size)
        return instance

    def build_without_cache(self, device: str, undo: UndoLog) -> Instance:
        require_room(self.size, device, self.options)
        return self._assemble(device)[0]

    def build_unfilled(self, device: str, undo: UndoLog) -> Instance:
        require_room(self.size, device, self.options, unfilled=True)
        instance, _ = self._assemble(device, unfilled=True)
        instance.once_filled = PREPARE.get(instance.kind, instance.once_filled)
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
        draws_late = self._quantises_as_it_draws and device != "meta"
        with matrices_on_meta() if (unfilled or draws_late) and not workload.pretrained else nullcontext():
            model = self._model("cpu" if unfilled else device)
            if workload.lora:
                add_adapters(model, workload.lora_rank)
        if self._format:
            self.quantisation = quantise_weights(model, self._format, device, self.options.convert)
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
            # Later releases of transformers have renamed it, and warn of the old name.
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        maker = InputMaker(model, workload.batch, workload.seq, device, seed + self.options.batch_number)
        inputs = maker.make(with_labels=instance.needs_gradients, decoded=self._decoded, images=workload.images)
        instance.kwargs = inputs.kwargs | ({"use_cache": False} if "use_cache" in maker.accepted else {})
        if workload.step in INFERENCE_STEPS:
            instance.prompt = token_input(instance)[1]
            instance.new_tokens = workload.new_tokens if workload.step == "generate" else 0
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


def _weight_format(config: Any, workload: HfModel, options: BuildOptions) -> WeightFormat | None:
    """`dtype` outranks the config."""
    named = getattr(config, "quantization_config", None)
    named = named or getattr(config.get_text_config(), "quantization_config", None)
    if named and workload.pretrained:
        raise InputError(
            f"We cannot load the quantised weights of {workload.model}. Leave workload.pretrained out, "
            "or name the unquantised model and add dtype=w4, w8 or w8a8."
        )
    if found := RUNNABLE.get(options.dtype.name):
        require_inference(f"dtype={found.name}", workload.step, options, "dtype=bf16")
    elif named:
        found = named_format(named)
        if options.dtype.math == "fp8":
            raise InputError(f"dtype=fp8 converts unquantised layers. Leave it out, or add {UNQUANTISE}.")
        require_inference(f"A model in {found.name}", workload.step, options, UNQUANTISE)
        found = replace(found, math=None) if found.math and options.lacks_math(found.math) else found
    return found


def _make_steps_alike(config: Any) -> Any:
    """LayerDrop skips layers at random, so no two steps would do the same work. Only decoding keeps a cache."""
    for name, value in vars(config).items():
        if re.fullmatch(r"(\w+_)?layerdrop", name):
            setattr(config, name, 0.0)
        elif name == "use_cache":
            config.use_cache = False
        elif name == "quantization_config":
            config.quantization_config = None
        elif name == "dtype":
            # Some releases of transformers would build a part of the model in its saved dtype.
            config.dtype = None
        elif hasattr(value, "model_type"):
            _make_steps_alike(value)
    return config
