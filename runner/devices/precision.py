"""How fp32 matmuls are computed, under torch's old switches and its `fp32_precision` ones.

The old getters raise once a new switch disagrees with them, and torch's compiler still calls them. So the new ones are
read here, and both kinds are written. A torch that lacks the new ones has only the old.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from runner.torch_private import optional, process

# An outer switch stands before those that inherit from it.
SWITCHES = (
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
)
BACKENDS = {"cpu": "mkldnn", "cuda": "cuda", "meta": "cuda"}
OLD_NAMES = {"tf32": "high", "bf16": "medium"}
NEW_SWITCHES = "the fp32_precision switches"


def matmul_precision(device: str) -> str:
    """highest, high or medium, as `torch.set_float32_matmul_precision` names them. `meta` follows CUDA's switch."""
    backend = BACKENDS.get(device.partition(":")[0])
    return OLD_NAMES.get(precision_switches()[backend, "matmul"], "highest") if backend else "highest"


def uses_tf32(device: str) -> bool:
    """Whether fp32 matmuls on this device may round their operands to TF32, or to less."""
    return matmul_precision(device) != "highest"


def set_matmul_precision(precision: str) -> None:
    """For every device, and for cuDNN's convolutions too, which would take TF32 and so have another peak."""
    torch.set_float32_matmul_precision(precision)
    with optional(NEW_SWITCHES):
        for switch in SWITCHES:
            # `highest` writes `ieee`, which would shut out an outer switch that the workload sets later.
            if switch[1] != "matmul" or precision == "highest":
                process.set_fp32_precision(*switch, "none")
    torch.backends.cudnn.allow_tf32 = precision != "highest"


def precision_switches() -> dict[tuple[str, str], str]:
    """`none` and `ieee` compute alike."""
    with optional(NEW_SWITCHES):
        return {switch: process.fp32_precision(*switch).replace("ieee", "none") for switch in SWITCHES}
    host = {old: new for new, old in OLD_NAMES.items()}.get(torch.get_float32_matmul_precision(), "none")
    conv = "tf32" if torch.backends.cudnn.allow_tf32 else "none"
    return {("mkldnn", "matmul"): host, ("cuda", "matmul"): host.replace("bf16", "tf32"), ("cuda", "conv"): conv}


@contextmanager
def precision_restored() -> Iterator[None]:
    before, cuda, host = precision_switches(), matmul_precision("cuda"), matmul_precision("cpu")
    try:
        yield
    finally:
        set_matmul_precision("medium" if host == "medium" else cuda)
        torch.backends.cudnn.allow_tf32 = before["cuda", "conv"] == "tf32"
        with optional(NEW_SWITCHES):
            for switch, value in before.items():
                if precision_switches()[switch] != value:
                    process.set_fp32_precision(*switch, value.replace("none", "ieee"))
