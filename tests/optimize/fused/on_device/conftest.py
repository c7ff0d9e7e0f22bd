import numpy as np
import pytest
import torch

FORMATS = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


@pytest.fixture(autouse=True, scope="session")
def interpreter_rounds_as_chips_do():
    """Triton's interpreter truncates to bf16, and halves a float8 whose rounding carries into an odd exponent."""
    from triton.runtime import interpreter

    original = interpreter._convert_float

    def convert(values, source, target, rounding):
        if source.is_fp32() and target.name in FORMATS:
            dtype = FORMATS[target.name]
            wide = torch.tensor(np.asarray(values).view(np.float32))
            narrow = wide.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
            return narrow.view(torch.uint16 if dtype.itemsize == 2 else torch.uint8).numpy()
        if source.is_bf16() and target.is_fp32():
            return np.asarray(values).view(np.uint16).astype(np.uint32) << 16
        return original(values, source, target, rounding)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_convert_float", convert)
        yield
