"""One of two ranks over HCCL. It takes a step in each layout, and writes what it sent."""

import json
import sys
from pathlib import Path

import torch
import torch_npu  # noqa: F401

from runner.layout import Layout
from runner.parallel.meshes import Meshes
from runner.parallel.sharding import shard
from runner.parallel.traffic import calls_made
from runner.undo import UndoLog
from runner.workloads.hf.recipe import HfRecipe
from runner.workloads.hf.settings import HfModel
from runner.workloads.recipe import BuildOptions
from tests.parallel.ranks import EXPERTS, MIXED, SMALL

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
torch.npu.set_device(device := f"npu:{rank}")
torch.distributed.init_process_group("hccl", f"file://{folder}/store", world_size=2, rank=rank)
found = {}
for name in ("replicas", "tensor", "context", "expert"):
    layout = Layout(2, **{name: 2})
    model_type, config = ("mixtral", SMALL | EXPERTS) if name == "expert" else ("llama", SMALL)
    model = HfModel(model_type=model_type, config=config, seq=16, accumulation=2, clip_norm=1)
    instance = HfRecipe(model, BuildOptions(MIXED, layout=layout, rank=rank)).build_unfilled(device, UndoLog())
    shard(instance, meshes := Meshes(layout, device))
    error = None
    with calls_made(meshes.dimension_of) as calls:
        try:
            instance.step()
        except Exception as raised:
            error = repr(raised)
    found[name] = {"error": error, "calls": sorted({call.collective for along, call in calls if along == name})}
(folder / f"{rank}.json").write_text(json.dumps(found))
torch.distributed.destroy_process_group()
