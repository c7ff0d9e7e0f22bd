"""One rank of `test_parity.py`. It steps each layout, and the same model on one device, and writes how they differ."""

import json
import sys
import traceback
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from runner.dtypes import DType
from runner.layout import Layout
from runner.parallel.meshes import Meshes
from runner.parallel.sharding import replicate, shard
from runner.parallel.traffic import calls_made
from runner.undo import UndoLog
from runner.workloads.hf.recipe import HfRecipe
from runner.workloads.hf.settings import HfModel
from runner.workloads.recipe import BuildOptions

RANKS = 4
FP32 = DType("fp32", "float32", "fp32")
MIXED = DType("mixed_bf16", master_weights=True)
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "vocab_size": 67,
    "pad_token_id": 0,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SCALED_BY_POSITION = {"rope_type": "default", "rope_theta": 1e4, "llama_4_scaling_beta": 0.5}
SCALED_BY_POSITION |= {"original_max_position_embeddings": 4}
SHARED_EXPERT = {"num_experts": 4, "num_experts_per_tok": 1, "moe_intermediate_size": 16}


@dataclass
class Trial:
    sizes: dict
    model_type: str = "llama"
    config: dict = field(default_factory=dict)
    workload: dict = field(default_factory=dict)
    dtype: DType = field(default_factory=lambda: FP32)
    ddp: bool = False
    compiled: bool = False
    routes_alike: bool = False


TRIALS = {
    "ddp, accumulated": Trial({"replicas": 4}, workload={"accumulation": 2}, ddp=True),
    "fsdp2": Trial({}),
    "hybrid, accumulated": Trial({"replicas": 2}, workload={"accumulation": 3}),
    "tensor alone": Trial({"tensor": 4}, config={"num_key_value_heads": 4, "tie_word_embeddings": True}),
    "tensor, with biases": Trial({"tensor": 2}, config={"attention_bias": True, "mlp_bias": True}),
    "tensor and replicas, with norms on heads": Trial({"tensor": 2, "replicas": 2}, "qwen3", {"head_dim": 8}),
    "tensor, packed matrices": Trial({"tensor": 2}, "phi3"),
    "tensor, LoRA": Trial({"tensor": 2}, workload={"lora": True, "lora_rank": 4}),
    "context alone, too few key heads": Trial({"context": 4}, workload={"attention": "eager"}),
    "context, sliding window": Trial({"context": 2}, "mistral", {"sliding_window": 5}),
    "context, attention that reads positions": Trial(
        {"context": 2}, "ministral3", {"head_dim": 8, "rope_parameters": SCALED_BY_POSITION}
    ),
    "tensor and context, checkpointed": Trial({"tensor": 2, "context": 2}, workload={"checkpointing": True}),
    "tensor and context, compiled": Trial(
        {"tensor": 2, "context": 2}, workload={"checkpointing": "selective"}, compiled=True
    ),
    "tensor, selective": Trial({"tensor": 2}, workload={"checkpointing": "selective"}),
    "tensor, mixed_bf16": Trial({"tensor": 2}, dtype=MIXED),
    "expert alone": Trial({"expert": 4}, "mixtral", EXPERTS),
    "expert, ranks with no token": Trial({"expert": 4}, "mixtral", EXPERTS, routes_alike=True),
    "expert and replicas": Trial({"expert": 2, "replicas": 2}, "mixtral", EXPERTS, {"checkpointing": True}),
    "tensor, whole experts": Trial({"tensor": 2}, "mixtral", EXPERTS | {"num_local_experts": 2}),
    "expert, tensor and context": Trial(
        {"expert": 2, "tensor": 2, "context": 2}, "qwen2_moe", SHARED_EXPERT | {"shared_expert_intermediate_size": 16}
    ),
}


def whole(part, like, meshes):
    """A weight or gradient, put together from all ranks' parts."""
    part = part.full_tensor() if hasattr(part, "full_tensor") else part.detach()
    dims = [dim for dim in range(like.dim()) if part.shape[dim] != like.shape[dim]]
    if not dims:
        return part.clone()
    parts = [torch.empty_like(part) for _ in range(RANKS)]
    dist.all_gather(parts, part.contiguous())
    count = like.shape[dims[0]] // part.shape[dims[0]]
    first = dist.get_rank() // count * count
    return torch.cat(parts[first : first + count], dims[0])


def bare(model):
    return {name.replace("_checkpoint_wrapped_module.", ""): weight for name, weight in model.named_parameters()}


def error(ours, exact):
    return float((ours.detach().float() - exact).norm() / exact.norm().clamp(min=1e-4))


def run(trial, meshes, undo):
    layout = meshes.layout
    settings = {"batch": 2, "seq": 16, "clip_norm": 0.01} | trial.workload
    model = HfModel(model_type=trial.model_type, config=SMALL | trial.config, **settings)
    options = BuildOptions(trial.dtype, layout=layout, rank=dist.get_rank())
    recipe = HfRecipe(model, options)
    ours = recipe.build("cpu", undo) if trial.ddp else recipe.build_unfilled("cpu", undo)
    if model.attention:
        recipe.swap_attention(ours, undo)
    replicate(ours) if trial.ddp else shard(ours, meshes)
    for name, weight in ours.module.named_parameters():
        if trial.routes_alike and name.endswith(".gate.weight"):
            weight.detach().zero_()
    if trial.compiled:
        from runner.optimize.compile.model import compile_model
        from runner.optimize.compile.options import CompileOptions

        compiled = compile_model(ours.module, undo, CompileOptions(backend="aot_eager", strategy="regional"))

    # One device takes every rank's batch at once, with nothing of ours but the weights.
    plain = HfRecipe(replace(model, checkpointing=False), BuildOptions(FP32)).build("cpu", undo).module
    exact = bare(plain)
    for name, weight in bare(ours.module).items():
        exact[name].data = whole(weight, exact[name], meshes).float()
    before = {name: weight.detach().clone() for name, weight in exact.items()}
    batches = [torch.empty_like(ours.kwargs["input_ids"]) for _ in range(RANKS)]
    dist.all_gather(batches, ours.kwargs["input_ids"])
    ids = torch.cat(batches[:: layout.sequence_parts])
    exact_loss = plain(input_ids=ids, labels=ids).loss
    exact_loss.backward()
    trained = [name for name, weight in exact.items() if weight.requires_grad]

    with calls_made(meshes.dimension_of) as calls:
        loss = ours.evaluate().float() * layout.tensor / RANKS
    dist.all_reduce(loss)
    weights = bare(ours.module)
    found = {
        "batches": len(ids.unique(dim=0)) // model.batch,
        "dimensions": sorted({dimension for dimension, _ in calls}),
        "loss": error(loss, exact_loss.detach()),
        "gradients": max(error(whole(weights[n].grad, exact[n], meshes), exact[n].grad) for n in trained),
    }
    ours.step()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), model.clip_norm)
    found["clipped"] = max(error(whole(weights[n].grad, exact[n], meshes), exact[n].grad) for n in trained)
    torch.optim.AdamW([exact[name] for name in trained], lr=1e-5, eps=1e-6).step()
    updates = [[whole(weights[n], exact[n], meshes) - before[n], exact[n].detach() - before[n]] for n in trained]
    found["update"] = error(*(torch.cat([pair[side].flatten() for pair in updates]) for side in (0, 1)))
    if trial.compiled:
        found["compiled"] = compiled.record(is_sharded=True).compiled
    return found


def main(rank, folder, trials):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=240), RANKS, rank)
    results, meshes = {}, {}
    for name, trial in trials.items():
        layout = Layout(RANKS, **trial.sizes)
        try:
            with UndoLog() as undo:
                results[name] = run(trial, meshes.setdefault(layout, Meshes(layout, "cpu")), undo)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


def launch(folder, trials):
    """The ranks fork from here, so that torch is imported once."""
    import multiprocessing

    import transformers.models.llama.modeling_llama  # noqa: F401
    from peft import LoraConfig  # noqa: F401

    ranks = [multiprocessing.get_context("fork").Process(target=main, args=(n, folder, trials)) for n in range(RANKS)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()


if __name__ == "__main__":
    launch(Path(sys.argv[1]), {name: TRIALS[name] for name in sys.argv[2:] or TRIALS})
