"""A 70B rank's build against the size of its shard, and our layouts' steps against the same with torch's own API."""

import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.harness import Comparison

GIB = 2**30
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8}
MODEL = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": 2048}
MODEL |= {"num_attention_heads": 8, "num_key_value_heads": 4}
RANKS, WARM_UP, ROUNDS, BATCH, SEQ = 4, 2, 60, 2, 128
LAYOUTS = {
    "FSDP2": {},
    "hybrid sharding": {"replicas": 2},
    "tensor parallelism": {"tensor": 4},
    "tensor parallelism and FSDP2": {"tensor": 2},
}
# Under FSDP2 both sides do the same work, and the ratio of their medians varies by about 1%.
NO_SLOWER = 0.97


def measure(device):
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as folder:
        for part in ("build", "steps"):
            subprocess.run([sys.executable, "-m", __name__, part, folder], env=on_cpu, check=True)
        build, steps = (json.loads(Path(folder, part).read_text()) for part in ("build", "steps"))
    what = f"peak resident memory of a llama_70b rank of 64, beyond its shard of {build['shard'] / GIB:.2f} GiB"
    yield Comparison(what, (build["peak"] - build["shard"]) / GIB, unit="GiB", target=2)
    for name, (ours, theirs) in steps.items():
        yield Comparison(f"{name}: CPU time of a step on {RANKS} gloo ranks", ours, theirs, "by hand", target=NO_SLOWER)


def build_rank(layout, config, rank, undo, dtype=None, **settings):
    from runner.dtypes import DType
    from runner.parallel.meshes import Meshes
    from runner.parallel.sharding import shard
    from runner.workloads.hf.recipe import HfRecipe
    from runner.workloads.hf.settings import HfModel
    from runner.workloads.recipe import BuildOptions

    options = BuildOptions(dtype or DType(), layout=layout, rank=rank)
    recipe = HfRecipe(HfModel(model_type="llama", config=config, **settings), options)
    shard(instance := recipe.build_unfilled("cpu", undo), Meshes(layout, "cpu"))
    return recipe, instance


def build(folder):
    """On the CPU, so that the shard itself is in the host's memory. The peak includes Python and its imports."""
    from runner.layout import Layout
    from runner.parallel.alone import join_fake_group
    from runner.tensors import bytes_of
    from runner.undo import UndoLog

    with UndoLog() as undo:
        join_fake_group(64, undo)
        _, instance = build_rank(Layout(64), LLAMA_70B, 0, undo, seq=4096)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        Path(folder, "build").write_text(json.dumps({"peak": peak, "shard": bytes_of(instance.parameters())}))


def by_hand(config, layout, ids):
    """As in torch's tutorial on tensor parallelism, and in torchtitan: DTensor plans, a parallel loss and FSDP2."""
    import torch
    import transformers
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, parallel

    model = transformers.LlamaForCausalLM(config)
    sizes = (layout.replicas, layout.state_shards // layout.tensor, layout.tensor)
    mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("replicas", "shards", "tensor"))
    if layout.tensor > 1:
        columns, rows = parallel.ColwiseParallel, parallel.RowwiseParallel
        plan = {
            "model.embed_tokens": rows(input_layouts=Replicate(), output_layouts=Shard(1)),
            "model.norm": parallel.SequenceParallel(),
            "lm_head": columns(input_layouts=Shard(1), output_layouts=Shard(-1), use_local_output=False),
            "model.layers.*.*layernorm": parallel.SequenceParallel(),
            "model.layers.*.self_attn": parallel.PrepareModuleInput(
                input_kwarg_layouts={"hidden_states": Shard(1)},
                desired_input_kwarg_layouts={"hidden_states": Replicate()},
            ),
            "model.layers.*.self_attn.[qkv]_proj": columns(),
            "model.layers.*.self_attn.o_proj": rows(output_layouts=Shard(1)),
            "model.layers.*.mlp": parallel.PrepareModuleInput(
                input_layouts=Shard(1), desired_input_layouts=Replicate()
            ),
            "model.layers.*.mlp.gate_proj": columns(),
            "model.layers.*.mlp.up_proj": columns(),
            "model.layers.*.mlp.down_proj": rows(output_layouts=Shard(1)),
        }
        parallel.parallelize_module(model, mesh["tensor"], plan)
    if layout.tensor < layout.ranks:
        for unit in (*model.model.layers, model.model.embed_tokens, model):
            fully_shard(unit, mesh=mesh["replicas", "shards"] if layout.replicas > 1 else mesh["shards"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, eps=1e-6, fused=True)
    targets = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100).flatten()

    def step():
        optimizer.zero_grad()
        if layout.tensor == 1:
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        else:
            logits = model(input_ids=ids, position_ids=torch.arange(SEQ)[None], use_cache=False).logits
            with parallel.loss_parallel():
                torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets).backward()
        optimizer.step()

    return step


def time_rank(rank, folder):
    """In turn, and as CPU time summed over the ranks, since they may outnumber the cores."""
    import torch
    import torch.distributed as dist

    from runner.dtypes import DType
    from runner.layout import Layout
    from runner.undo import UndoLog

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    found = {}
    for name, sizes in LAYOUTS.items():
        layout, fp32 = Layout(RANKS, **sizes), DType("fp32", "float32", "fp32")
        recipe, instance = build_rank(layout, MODEL, rank, UndoLog(), fp32, batch=BATCH, seq=SEQ)
        sides = (instance.step, by_hand(recipe.config, layout, instance.kwargs["input_ids"]))
        seconds = torch.zeros(2, WARM_UP + ROUNDS)
        for turn in range(WARM_UP + ROUNDS):
            for side in (turn % 2, 1 - turn % 2):
                dist.barrier()
                started = time.process_time()
                sides[side]()
                seconds[side, turn] = time.process_time() - started
        dist.all_reduce(seconds)
        found[name] = [statistics.median(row[WARM_UP:]) for row in seconds.tolist()]
    if rank == 0:
        Path(folder, "steps").write_text(json.dumps(found))
    dist.destroy_process_group()


def steps(folder):
    import transformers.models.llama.modeling_llama  # noqa: F401

    ranks = [multiprocessing.get_context("fork").Process(target=time_rank, args=(n, folder)) for n in range(RANKS)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()


if __name__ == "__main__":
    {"build": build, "steps": steps}[sys.argv[1]](sys.argv[2])
