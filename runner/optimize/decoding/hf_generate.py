"""`model.generate` on our decoder. transformers prepares the settings, logits processors and stopping criteria."""

import inspect
from collections.abc import Callable
from itertools import chain
from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode

from runner.optimize.decoding.base import Decoder
from runner.optimize.decoding.kept import KeptDecoder, NoDecoderError
from runner.optimize.decoding.loop import left_padded_lengths
from runner.optimize.decoding.static_cache import cache_name
from runner.optimize.ops.witness import Witness
from runner.optimize.stand_ins import stand_in
from runner.undo import UndoLog

SIGNATURE = inspect.signature(GenerationMixin.generate)
CACHE_FIELD = str(cache_name(GenerateDecoderOnlyOutput))
COVERED_ARGUMENTS = {
    "inputs", "generation_config", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer",
    "negative_prompt_ids", "negative_prompt_attention_mask", "input_ids", "attention_mask", "tokenizer",
}  # fmt: skip
UNCOVERED_SETTINGS = ("output_attentions", "output_hidden_states", "token_healing", "prefill_chunk_size")
COVERED_CACHES = (None, "dynamic", "static", "hybrid", "sliding_window")
COVERED_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
DROPOUT_RATES = ("attention_dropout", "jitter_noise")

NAME, TARGET, OWN_CODE = "fast decoding", "generate", "model"
DESCRIPTIONS = {
    "triton": "our decoder, with Triton kernels",
    "torch_npu": "our decoder, with torch_npu's operators",
    "torch": "our decoder, with torch's operators",
    "static_cache": "transformers' static cache",
}


def speed_up_generate(model: nn.Module, undo: UndoLog, witness: Witness) -> "FastGenerate | None":
    """None where the model has no `generate` of transformers."""
    # peft and other wrappers pass `generate` on to the model inside.
    inner: Any = next((each for each in model.modules() if isinstance(each, GenerationMixin)), None)
    if inner is None or type(inner).generate is not GenerationMixin.generate or "generate" in vars(inner):
        return None
    fast = FastGenerate(inner, witness)
    fast.kept.prepare(undo)
    stand_in(inner, fast, undo, name="generate")
    undo.defer("the cache of generate", fast.release)
    return fast


class FastGenerate:
    """Stands in for the method. `path` and `reason` say how the last call ran."""

    def __init__(self, model: Any, witness: Witness) -> None:
        self.model, self.kept = model, KeptDecoder(model)
        self.path: str | None = None
        self.reason: str | None = None
        self._in_use, self._witness = Lock(), witness

    def release(self) -> None:
        """Free the cache and the graph, which are otherwise kept for the next call. A running call keeps them."""
        if self._in_use.acquire(blocking=False):
            self.kept.close()
            self._in_use.release()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = SIGNATURE.bind(self.model, *args, **kwargs).arguments
        given = {name: value for name, value in given.items() if name not in ("self", "kwargs")} | given.get(
            "kwargs", {}
        )
        settings = {name: value for name, value in given.items() if name not in COVERED_ARGUMENTS}
        config, others = self.model._prepare_generation_config(given.get("generation_config"), **settings)
        reason = self._why_not(
            config, [name for name, value in others.items() if value is not None and value is not False]
        )
        if not reason and self._in_use.acquire(blocking=False):
            try:
                if not (reason := self.kept.refresh()):
                    return self._generate(config, given)
            finally:
                self._in_use.release()
        self._say(OWN_CODE, reason or "another call is using the cache")
        return GenerationMixin.generate(self.model, *args, **kwargs)

    def _generate(self, config: Any, given: dict[str, Any]) -> Any:
        if config.stop_strings and given.get("tokenizer") is not None:
            # transformers keeps the tokenizer from a loop that is not its own.
            stop = StopStringCriteria(given["tokenizer"], config.stop_strings)
            criteria = StoppingCriteriaList([*(given.get("stopping_criteria") or ()), stop])
            given |= {"stop_strings": None, "stopping_criteria": criteria}
        with UndoLog() as undo:
            # With no dropout the mode changes no result, and the check must not take the training step's fast paths.
            for module in (each for each in self.model.modules() if each.training):
                undo.set_attribute(module, "training", False)
            return GenerationMixin.generate(
                self.model, **given | {"custom_generate": self._loop(given.get("streamer"))}
            )

    def _why_not(self, config: Any, other_arguments: list[str]) -> str | None:
        if uncovered := [*other_arguments, *(name for name in UNCOVERED_SETTINGS if getattr(config, name, None))]:
            return f"the call sets {uncovered[0]}"
        if (mode := config.get_generation_mode()) not in COVERED_MODES:
            return f"the call asks for {mode.value}"
        if config.cache_implementation not in COVERED_CACHES or getattr(config, "is_assistant", False):
            return "the call needs a cache of transformers"
        if torch.is_autocast_enabled(self.model.device.type):
            return "autocast is on"
        if "prepare_inputs_for_generation" in vars(self.model):
            return "prepare_inputs_for_generation is replaced"
        if any(module.training and _drops_out(module) for module in self.model.modules()):
            return "the model is in training mode and has dropout"
        return None

    def _say(self, path: str, reason: str | None) -> None:
        self.path, self.reason = path, reason
        if path != OWN_CODE:
            self._witness.expect(TARGET, DESCRIPTIONS[path], NAME, lambda: 0, ran=True)
        if reason:
            self._witness.pass_over(TARGET, NAME, reason)

    def _loop(self, streamer: Any) -> Callable[..., Any]:
        def loop(model: Any, input_ids: Tensor, **given: Any) -> Any:
            mask = given.get("attention_mask")
            try:
                if mask is not None and (mask.shape != input_ids.shape or left_padded_lengths(mask) is None):
                    raise NoDecoderError("a prompt has padding that is not on its left")
                decoder = self.kept.holding(input_ids, given["generation_config"].max_length)
            except NoDecoderError as error:
                self._say(OWN_CODE, str(error))
                return model._sample(input_ids, streamer=streamer, **given)
            self._say(decoder.path, decoder.reason)
            return self._sample(
                decoder, input_ids, torch.ones_like(input_ids) if mask is None else mask, streamer, given
            )

        return loop

    def _sample(self, decoder: Decoder, ids: Tensor, mask: Tensor, streamer: Any, given: dict[str, Any]) -> Any:
        config, criteria, where = given["generation_config"], given["stopping_criteria"], self.model.device
        is_full = config.return_dict_in_generate
        scores: Any = () if is_full and config.output_scores else None
        raw: Any = () if is_full and config.output_logits else None
        pad = (
            config._pad_token_tensor.to(ids.device) if any(hasattr(each, "eos_token_id") for each in criteria) else None
        )
        ended, mask = torch.zeros(len(ids), dtype=torch.bool, device=ids.device), mask.to(where)
        logits = decoder.prefill(ids.to(where), mask)
        while True:
            logits = logits.to(ids.device, torch.float32, copy=True)
            processed = given["logits_processor"](ids, logits)
            scores, raw = scores if scores is None else (*scores, processed), raw if raw is None else (*raw, logits)
            tokens = torch.multinomial(processed.softmax(-1), 1)[:, 0] if config.do_sample else processed.argmax(-1)
            if pad is not None:
                tokens = torch.where(ended, pad, tokens)
            ids = torch.cat([ids, tokens[:, None]], 1)
            ended = ended | criteria(ids, scores)
            read = _read_later(ended, *([] if streamer is None else [tokens]))
            # The next step is queued before the host learns whether it is needed, so the device never waits for it.
            is_ahead = decoder.has_graph and ids.shape[1] < min(config.max_length, decoder.capacity + 1)
            if is_ahead:
                logits = decoder.step(tokens)
            has_ended, *new = read()
            if streamer is not None:
                streamer.put(new[0])
            if has_ended.all():
                break
            if ids.shape[1] > decoder.capacity:
                decoder = self.kept.holding(ids, config.max_length)
                longer = nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
                logits = decoder.prefill(ids.to(where), longer)
            elif not is_ahead:
                logits = decoder.step(tokens)
        if streamer is not None:
            streamer.end()
        if not is_full:
            return ids
        cache = self._exported(decoder, (mask == 0).sum(1), ids.shape[1] - 1) if config.use_cache else None
        return GenerateDecoderOnlyOutput(sequences=ids, scores=scores, logits=raw, **{CACHE_FIELD: cache})

    def _exported(self, decoder: Decoder, padding: Tensor, width: int) -> Any:
        """A cache from which transformers can go on."""
        cache = DynamicCache(config=self.model.config)
        for layer in range(len(cache.layers)):
            cache.update(*decoder.keys_and_values(layer, padding, width), layer)
        return cache


def _drops_out(module: nn.Module) -> bool:
    rates = ("p",) if isinstance(module, nn.Dropout) else ()
    return any(isinstance(rate := vars(module).get(name), float) and rate for name in chain(rates, DROPOUT_RATES))


def _read_later(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """Starts copies to the host. What it gives waits for them, and not for the work that was queued since."""
    if tensors[0].device.type == "cpu":
        return lambda: list(tensors)
    copies = [each.to("cpu", non_blocking=True) for each in tensors]
    copied = torch.get_device_module(tensors[0].device).current_stream(tensors[0].device).record_event()

    def read() -> list[Tensor]:
        copied.synchronize()
        return copies

    return read
