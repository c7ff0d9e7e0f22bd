"""An fp32 result is judged against fp64, which some chips lack."""

import torch

# In place of such a chip, the host computes the truth. Further than this from eager it has computed something else,
# as when it draws other random numbers, and would excuse any error.
HOST_AGREES_WITHIN = 0.01


def has_fp64(device: torch.device | str) -> bool:
    """An NPU answers a cast to fp64 with fp32, and no error."""
    return torch.empty(1, device=device).to(torch.float64).dtype == torch.float64
