"""Our own ops for Llama-style models, and how they go into a Hugging Face model."""

NAME = "fused"
FUSE_FROM = 2**23
"""The least tokens x hidden size that is worth fusing. Below it, launches cost more than the kernels save."""
