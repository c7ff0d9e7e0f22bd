"""The decoder against one written by hand, against transformers' own recipe, and against the memory's speed."""

import gc
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationMixin

from runner import api
from runner.formats import RUNNABLE
from runner.optimize.decoding.decoder import open_decoder
from runner.optimize.quantise import convert
from runner.undo import UndoLog
from tests.benchmarks.decode_by_hand import merged, steps_by_hand
from tests.benchmarks.harness import Comparison, seconds_of

SIZES = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim",
    "vocab_size", "tie_word_embeddings",
)  # fmt: skip
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
# No size in the kernels was chosen on those after the first two.
MODELS = {
    "Llama 1B": ("llama", (2048, 8192, 16, 32, 8, 64, 128256, True), {}),
    "Llama 8B": ("llama", (4096, 14336, 32, 32, 8, 128, 128256, False), {}),
    "Llama 3B": ("llama", (3072, 8192, 28, 24, 8, 128, 128256, True), {}),
    "Qwen3 4B": ("qwen3", (2560, 9728, 36, 32, 8, 128, 151936, True), {}),
    "Gemma 3 4B": ("gemma3_text", (2560, 10240, 34, 8, 4, 256, 262208, True), {"sliding_window": 1024}),
    "Qwen3 30B-A3B, 12 layers": ("qwen3_moe", (2048, 6144, 12, 32, 4, 128, 151936, False), EXPERTS),
    "SmolLM2 135M": ("llama", (576, 1536, 30, 9, 3, 64, 49152, True), {}),
}
H200_PEAK = 989.4e12
NEW_TOKENS, PROMPT = 128, 4096
ROUNDS = 3


def build(name, kind="cuda", **changes):
    family, sizes, more = MODELS[name]
    settings = dict(zip(SIZES, sizes, strict=True)) | more | {"max_position_embeddings": 32768, "eos_token_id": None}
    config = AutoConfig.for_model(family, **settings | changes)
    gc.collect()
    torch.manual_seed(0)
    with torch.device(kind):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32 if kind == "cpu" else torch.bfloat16).eval()


def prompts(model, batch, width):
    return torch.randint(2, model.config.vocab_size, (batch, width), device=model.device)


def milliseconds_of(*works, calls=20, rounds=ROUNDS):
    """The median of each, in turns."""

    def repeat(work, times):
        for _ in range(times):
            work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def one(work):
        repeat(work, calls // 4)
        return 1e3 * seconds_of(partial(repeat, work, calls)) / calls

    return [
        statistics.median(each) for each in zip(*([one(work) for work in works] for _ in range(rounds)), strict=True)
    ]


def last_step(model, ids, undo):
    """Our decoder, and its step on the last of these tokens. Taking the step back is timed with it."""
    decoder, tokens = open_decoder(model, *ids.shape, undo), ids[:, -1].clone()
    assert (decoder.path, decoder.has_graph) == ("triton", True), decoder.reason
    decoder.prefill(ids[:, :-1])
    return decoder, lambda: decoder.rewind() or decoder.step(tokens)


def bytes_read(model, decoder):
    """Each weight but the embedding table, the experts that one token chooses, and the cache."""
    config = model.config
    share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
    weights = dict(model.named_parameters(remove_duplicate=False))
    del weights["model.embed_tokens.weight"]
    return (
        sum(each.nbytes * (share if "experts" in name else 1) for name, each in weights.items()) + decoder.cache_bytes
    )


def decode_step(name, batch, context, target=None, by_hand=True):
    """The target is to spend half as long above the floor as the peer does."""
    model, what = build(name), f"decode, {name}, {batch} x {context}"
    weights = [merged(block) for block in model.model.layers] if by_hand else []
    torch.cuda.empty_cache()
    ids, source = prompts(model, batch, context), torch.empty(2**29, dtype=torch.uint8, device="cuda")
    with UndoLog() as undo:
        decoder, step = last_step(model, ids, undo)
        caches = list(zip(decoder.cache_tensors[::2], decoder.cache_tensors[1::2], strict=True))
        peers = steps_by_hand(model, weights, ids[:, -1].clone(), caches) if by_hand else []
        for peer in peers:
            assert torch.cosine_similarity(peer().float(), step().float()).min() > 0.98
        copy, ours, *theirs = milliseconds_of(partial(torch.empty_like(source).copy_, source), step, *peers)
        floor = bytes_read(model, decoder) / (2 * source.nbytes) * copy
    yield Comparison(what, ours, floor, "floor", "ms")
    if theirs:
        yield Comparison(what, ours, min(theirs), "by hand", "ms")
        yield Comparison(f"{what}, above the floor", ours - floor, min(theirs) - floor, "by hand", "ms", target)


def quantised_steps(name="Llama 8B", batches=(1, 16), context=1024):
    targets = {("w8", 1): 1.6, ("w4", 1): 2.3}
    with UndoLog() as undo:
        steps = {}
        for weights in ("w4", "w8", "bf16"):
            model = build(name)
            for linear in [each for each in model.modules() if type(each) is torch.nn.Linear and weights != "bf16"]:
                convert(linear, "weight", RUNNABLE[weights])
            steps |= {(weights, batch): last_step(model, prompts(model, batch, context), undo)[1] for batch in batches}
        times = dict(zip(steps, milliseconds_of(*steps.values(), calls=12), strict=True))
    for (weights, batch), ours in times.items():
        if weights != "bf16":
            what = f"decode, {name}, {batch} x {context}, {weights}"
            yield Comparison(what, ours, times["bf16", batch], "our bf16", "ms", targets.get((weights, batch)))


def prefill(name="Llama 8B"):
    model = build(name)
    config, ids = model.config, prompts(model, 1, PROMPT)
    matmuls = 2 * PROMPT * sum(each.numel() for each in model.model.layers.parameters() if each.dim() == 2)
    attention = 2 * PROMPT * (PROMPT + 1) * config.num_attention_heads * config.head_dim * config.num_hidden_layers
    flops = matmuls + attention + 2 * model.lm_head.weight.numel()
    with UndoLog() as undo, torch.no_grad():
        works = partial(open_decoder(model, 1, PROMPT, undo).prefill, ids), partial(model, ids, logits_to_keep=1)
        for work in works:
            work()
        ours, plain = milliseconds_of(*works, calls=4, rounds=2)
    what = f"prefill, {name}, 1 x {PROMPT}"
    yield Comparison(what, ours, plain, "the plain model", "ms")
    yield Comparison(f"{what}; the ratio is the MFU of an H200", ours, 1e3 * flops / H200_PEAK, "peak", "ms", 0.62)


def request(name, batch, context, kind="cuda", target=2):
    """On a GPU, the static cache makes transformers compile with `reduce-overhead`."""
    model = build(name, kind)
    ids = prompts(model, batch, context - NEW_TOKENS)
    settings = {
        "attention_mask": torch.ones_like(ids),
        "max_new_tokens": NEW_TOKENS,
        "do_sample": True,
        "pad_token_id": 0,
    }
    recipe = {"cache_implementation": "static"} if kind == "cuda" else {}
    theirs = partial(GenerationMixin.generate, model, ids, **settings, **recipe)
    # The peer gets a model that we have not touched, with the same weights.
    twin = build(name, "meta")
    twin.load_state_dict(model.state_dict(), assign=True)
    twin.model.rotary_emb = model.model.rotary_emb
    ours = partial(api.optimize(twin, quiet=True).generate, ids, **settings)
    for work in (theirs, theirs, ours):
        assert work().shape[1] == context
    assert api.optimization_of(twin).generate.reason is None
    times = milliseconds_of(ours, theirs, calls=1, rounds=ROUNDS if batch == 1 else 1)
    what = f"generate, {name}, {batch} x ({context - NEW_TOKENS} + {NEW_TOKENS})"
    yield Comparison(what, *times, "reduce-overhead" if recipe else "the plain model", "ms", target)


def cold_build_seconds(layers):
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"], UndoLog() as undo:
        model = build("Llama 1B", num_hidden_layers=layers)
        torch.cuda.synchronize()
        return seconds_of(partial(open_decoder, model, 1, 1024, undo))


def build_time():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        shallow, deep = pool.map(cold_build_seconds, (4, 64))
    yield Comparison("cold build of a decoder, Llama 1B's layer x 64", deep, shallow, "x 4", target=0.8)


PARTS = [
    partial(decode_step, "Llama 1B", 1, 1024, target=2),
    partial(decode_step, "Llama 8B", 1, 1024, target=2),
    partial(decode_step, "Llama 8B", 16, 2048, target=2),
    quantised_steps,
    prefill,
    partial(request, "Llama 1B", 1, 1024),
    partial(request, "Llama 8B", 16, 2048),
    build_time,
    partial(decode_step, "Llama 3B", 40, 700),
    partial(decode_step, "Qwen3 4B", 3, 5000),
    partial(decode_step, "Gemma 3 4B", 1, 3000, by_hand=False),
    partial(decode_step, "Qwen3 30B-A3B, 12 layers", 1, 1024, by_hand=False),
]


def measure(kind):
    for part in {"cuda": PARTS, "cpu": [partial(request, "SmolLM2 135M", 1, 256, "cpu", None)]}.get(kind, ()):
        yield from part()
