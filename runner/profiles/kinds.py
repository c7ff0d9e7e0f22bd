"""Whether a kernel is a matmul, attention, a format conversion, communication or other work, by its name."""

import re
from functools import lru_cache

from runner.profiles.events import Kernel

Words = tuple[tuple[str, str], ...]
"""Kinds and their patterns. The first that matches wins."""

KINDS = ("matmul", "attention", "other", "format_conversion", "communication")
FLOPS_RANGE = re.compile(r"(\d+)-(.+)")
"""The name of a range that tells its FLOPs: ours, or one of torch_npu's."""
# Attention's kernels and fused collectives also carry the words of a matmul.
WORDS: Words = (
    ("communication", r"c10d|gloo:|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all"),
    ("attention", r"(attention|attn)(?!_(inputs?|outputs?|proj|norm|mask|bias))"),
    ("matmul", r"matmul|gemm|convolution|conv\dd|addmv|rnn|(::|_)(add|b|addb|baddb)?mm(_|$)|::(mv|v?dot)$"),
)
# Inductor names a fused kernel after the operators around it, though it holds only their elementwise parts.
ELEMENTWISE = re.compile(r"triton_(poi|red|per|unk)|cpp_fused")
CPP_KERNEL = re.compile(r"cpp_fused\w*")


@lru_cache(maxsize=1 << 14)
def kind_by(words: Words, name: str, operator: str | None = None) -> str | None:
    if ELEMENTWISE.match(name):
        return None
    # A custom op may launch kernels of several kinds, so only torch's own operators speak for theirs.
    texts = [name.lower(), operator if operator and operator.startswith(("aten::", "c10d")) else ""]
    return next((kind for kind, pattern in words if any(re.search(pattern, text) for text in texts)), None)


def kind_of(kernel: Kernel) -> str:
    return kernel.kind or kind_by(WORDS, kernel.name, kernel.operator) or "other"
