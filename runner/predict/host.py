"""The host's time for a call. It includes a share of the Python code around the call."""

from runner.predict.costs import Coefficients
from runner.predict.kernels import HostMode

AUTOGRAD = 1.3
"""How much longer an eager call takes in a step that has a backward pass."""
START_OF_TRAINING = 0.6e-3
"""Seconds for freeing the gradients and entering the model, while the device has nothing to do."""
HOST_SHAPES = {
    "host view": 4e-6,
    "host launch": 12e-6,
    "host matmul": 20e-6,
    "host grouped matmul": 50e-6,
    "host attention": 60e-6,
    "host convolution": 40e-6,
    "host optimizer": 300e-6,
    "host synchronize": 15e-6,
    "host compiled launch": 40e-6,
    "host region": 300e-6,
    "host replay": 15e-6,
    "host triton": 60e-6,
    "host custom_op": 60e-6,
    "host fsdp": 500e-6,
}
LIBRARY_CALLS = {
    "grouped_mm": "grouped matmul",
    "mm": "matmul",
    "attention": "attention",
    "convolution": "convolution",
    "_fused_adam": "optimizer",
    "_foreach": "optimizer",
}


def host_class(operator: str, mode: HostMode, launches: bool) -> str | None:
    """The key of HOST_SHAPES. None for a call that costs the host nothing."""
    if operator == "region":
        return {"eager": None, "compiled": "host region", "graph": "host replay"}[mode]
    if operator == "synchronize":
        return "host synchronize"
    if mode == "graph":
        return None
    if operator in ("triton", "custom_op", "fsdp"):
        return f"host {operator}"
    if not launches:
        return "host view" if mode == "eager" else None
    library = next((name for part, name in LIBRARY_CALLS.items() if part in operator), None)
    return f"host {library or ('launch' if mode == 'eager' else 'compiled launch')}"


def host_seconds(operator: str, mode: HostMode, launches: bool, coefficients: Coefficients) -> float:
    name = host_class(operator, mode, launches)
    return coefficients.get("host", 1) * coefficients.get(name, HOST_SHAPES[name]) if name else 0.0
