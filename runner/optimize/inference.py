"""Has a prefill, decode or generate step run on a decoder: a static cache, fused kernels and one graph a token."""

from typing import Any

from runner.optimize.decoding.decoder import open_decoder
from runner.optimize.decoding.generation import generate
from runner.results.records import Decoding
from runner.undo import UndoLog
from runner.workloads.hf.generate import TEMPERATURE, TOP_K
from runner.workloads.instance import DecoderCache, Instance


def use_decoder(instance: Instance, undo: UndoLog) -> Decoding:
    """Its results keep the names and shapes of the model's own, so that a check can compare them."""
    prompt, kind, new_tokens, keep = instance.prompt, instance.kind, instance.new_tokens, instance.requests.append
    assert prompt is not None
    batch, length = prompt.shape
    decoder = open_decoder(instance.module, batch, length + max(new_tokens - 1, 0), undo, graph=kind != "prefill")

    def request(input_ids: Any) -> Any:
        generation = generate(decoder, input_ids, new_tokens, temperature=TEMPERATURE, top_k=TOP_K)
        keep(generation.seconds)
        return generation.tokens

    instance.held_inputs, instance.rewind, instance.kwargs = [], decoder.rewind, {"input_ids": prompt}
    instance.decoder_cache = DecoderCache(decoder.cache_tensors)
    if kind == "generate":
        instance.call = request
    elif kind == "prefill":
        instance.call = lambda input_ids: {"logits": decoder.prefill(input_ids)[:, None]}
    else:
        decoder.prefill(prompt[:, :-1])
        instance.kwargs = {"input_ids": prompt[:, -1].clone()}
        instance.call = lambda input_ids: {"logits": decoder.step(input_ids)[:, None]}
    return Decoding(decoder.path, decoder.reason, decoder.has_graph)
