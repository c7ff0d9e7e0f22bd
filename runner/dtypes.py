"""The precisions that a run can ask for, and the names of number formats."""

from dataclasses import dataclass

TORCH_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
SHORT_NAMES = {
    **{name: short for short, name in TORCH_NAMES.items()},
    "float": "fp32",
    "half": "fp16",
    "double": "fp64",
    "float8": "fp8",
    "float8_e4m3fn": "fp8",
    "float8_e5m2": "fp8",
    "tensorfloat32": "tf32",
    "hf32": "tf32",
    "amp_bfloat16": "amp_bf16",
    "mixed_bfloat16": "mixed_bf16",
}


def short_name(dtype: object) -> str:
    """One spelling for `BF16`, `bfloat16` and `torch.bfloat16`. Presets and FLOP counts are keyed by it."""
    name = str(dtype).strip().lower().removeprefix("torch.")
    return SHORT_NAMES.get(name, name)


@dataclass
class DType:
    """A file of `conf/dtype/`."""

    name: str = "bf16"
    weights: str = "bfloat16"
    """The torch dtype of parameters and floating-point inputs."""
    math: str = "bf16"
    """The format of the matmuls, as a preset names it."""
    autocast: str | None = None
    """The torch dtype that the forward pass is autocast to."""
    master_weights: bool = False
    """Whether a train step keeps the weights and the optimizer's state in fp32 besides. fp16 always does."""
    matmul_precision: str = "highest"
    """For `torch.set_float32_matmul_precision`; `high` allows TF32."""
    explicit: bool = True
    """False where the user named no dtype, so that an operator suite takes each family's own."""
