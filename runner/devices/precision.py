"""How fp32 matmuls are computed, under torch's old switches and its `fp32_precision` ones.

The old getters raise once a new switch disagrees with them, and torch's compiler still calls them. So the new ones are
read here, and both kinds are written. A torch that lacks the new ones has only the old.

An NPU follows none of them. It has two switches of its own for HF32, its form of TF32, which goes by that name here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from runner.torch_private import optional, process

# An outer switch stands before those that inherit from it.
SWITCHES = (
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
)
BACKENDS = {"cpu": "mkldnn", "cuda": "cuda", "meta": "cuda", "npu": "npu"}
OLD_NAMES = {"tf32": "high", "bf16": "medium"}
NEW_SWITCHES = "the fp32_precision switches"
HAS_NEW_SWITCHES = hasattr(torch.backends, "fp32_precision")
USE_HF32 = 3
"""As `torch.npu.matmul.cube_math_type`, which overrules both switches once it is set."""


def matmul_precision(device: str) -> str:
    """highest, high or medium, as `torch.set_float32_matmul_precision` names them. `meta` follows CUDA's switch."""
    backend = BACKENDS.get(device.partition(":")[0])
    return OLD_NAMES.get(precision_switches().get((backend, "matmul"), ""), "highest") if backend else "highest"


def uses_tf32(device: str) -> bool:
    """Whether fp32 matmuls on this device may round their operands to TF32, or to less."""
    return matmul_precision(device) != "highest"


def set_matmul_precision(precision: str) -> None:
    """For every device, and for convolutions too, which on a GPU or an NPU would take TF32 and so have another peak."""
    torch.set_float32_matmul_precision(precision)
    with optional(NEW_SWITCHES):
        for switch in SWITCHES if HAS_NEW_SWITCHES else ():
            # `highest` writes `ieee`, which would shut out an outer switch that the workload sets later.
            if switch[1] != "matmul" or precision == "highest":
                process.set_fp32_precision(*switch, "none")
    torch.backends.cudnn.allow_tf32 = precision != "highest"
    for switch in _npu_switches().values():
        switch.allow_hf32 = precision != "highest"


def precision_switches() -> dict[tuple[str, str], str]:
    """By back end and operator. `none` and `ieee` compute alike."""
    npu = _npu_switches()
    forced = npu["matmul"].cube_math_type if npu else None
    is_hf32 = {op: switch.allow_hf32 if forced is None else forced == USE_HF32 for op, switch in npu.items()}
    return _torch_switches() | {("npu", op): "tf32" if is_on else "none" for op, is_on in is_hf32.items()}


def _npu_switches() -> dict[str, Any]:
    npu = getattr(torch, "npu", None)
    return {"matmul": npu.matmul, "conv": npu.conv} if npu else {}


def _torch_switches() -> dict[tuple[str, str], str]:
    with optional(NEW_SWITCHES):
        if HAS_NEW_SWITCHES:
            return {switch: process.fp32_precision(*switch).replace("ieee", "none") for switch in SWITCHES}
    host = {old: new for new, old in OLD_NAMES.items()}.get(torch.get_float32_matmul_precision(), "none")
    conv = "tf32" if torch.backends.cudnn.allow_tf32 else "none"
    return {("mkldnn", "matmul"): host, ("cuda", "matmul"): host.replace("bf16", "tf32"), ("cuda", "conv"): conv}


@contextmanager
def precision_restored() -> Iterator[None]:
    before, cuda, host = _torch_switches(), matmul_precision("cuda"), matmul_precision("cpu")
    allowed_hf32 = [(switch, switch.allow_hf32) for switch in _npu_switches().values()]
    try:
        yield
    finally:
        set_matmul_precision("medium" if host == "medium" else cuda)
        torch.backends.cudnn.allow_tf32 = before["cuda", "conv"] == "tf32"
        for switch, is_allowed in allowed_hf32:
            switch.allow_hf32 = is_allowed
        with optional(NEW_SWITCHES):
            for switch, value in before.items() if HAS_NEW_SWITCHES else ():
                if _torch_switches()[switch] != value:
                    process.set_fp32_precision(*switch, value.replace("none", "ieee"))
