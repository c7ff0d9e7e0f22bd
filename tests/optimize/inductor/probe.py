"""A workload that notes the compiler's settings as a later stage finds them."""

import json
import os
import sys
from pathlib import Path

import torch

SEEN = {}


def build(device, dtype, into=None):
    modules = {"options": torch._inductor.config, "dynamo": torch._dynamo.config, "functorch": torch._functorch.config}
    SEEN.update({name: module.get_config_copy() for name, module in modules.items()}, environment=dict(os.environ))
    if into:
        config = sys.modules["torch_npu._inductor.config"]
        found = {name: value for name, value in vars(config).items() if not name.startswith("_")}
        found |= {f"catlass.{name}": getattr(config.catlass, name) for name in vars(config.catlass)}
        found["acc_comp_tol"] = {str(dtype): limits for dtype, limits in config.acc_comp_tol.items()}
        found["disable_cpu_input_check"] = config.npugraph_trees.disable_cpu_input_check
        found["log_level"] = config.log.getEffectiveLevel()
        Path(into).write_text(json.dumps({"torch_npu": found, **SEEN}, default=str))
    return torch.relu, (torch.ones(8, device=device, dtype=dtype),)
