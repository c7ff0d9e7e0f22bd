"""Labels from the strings that Ascend's text files and database share."""

import re
from functools import lru_cache

from runner.profiles.collectives import collective_in
from runner.profiles.events import Dims, Label, Task, Transfer
from runner.profiles.kinds import Words, kind_by

# A fused kernel such as AllGatherMatmul or DispatchFFNCombine does a matmul's work.
WORDS: Words = (
    ("attention", "attention|attn|mla(prefill|decode|kernel)|lightningindexer"),
    ("matmul", "matmul|gemm|conv[23]d|catlass|^triton_tem|ffn|mlaprolog|mlapreprocess"),
    ("communication", "^hcom|^hccl|^moedistribute|^aivkernel"),
    ("format_conversion", r"^(trans_)?transdata"),
    # These prepare or finish the work of another kernel, whose operator would else lend them its kind.
    ("other", r"^(memset|cast|transpose|tensormove|asstrided|slice|pad|reducesum|(add|muls?)\d*$)|atomicaddrclean"),
)
COMMUNICATION_CORES = ("HCCL", "COMMUNICATION")
FLOPS_DOMAIN = "mfu_flops"
NOTHING = ("", "N/A")
HCOM_NUMBERS = re.compile(r"(?<=_)_\d.*")


def _entries(text: str | None) -> list[str]:
    """One for each argument."""
    text = (text or "").strip().strip('"')
    return [] if text in NOTHING else [entry.strip() for entry in text.split(";")]


def _shapes(text: str | None) -> list[Dims]:
    sizes = ([size.strip() for size in entry.split(",")] for entry in _entries(text))
    return [[int(size) for size in shape] if all(map(str.isdecimal, shape)) else [] for shape in sizes]


def kernel_name(name: str) -> str:
    """Each collective has a running number, as in hcom_allReduce__586_1_1."""
    return HCOM_NUMBERS.sub("", name) if name.startswith("hcom_") else name


def kernel_label(
    name: str,
    op_type: str | None = None,
    core: str | None = None,
    *shapes: str | None,
    transfer: Transfer | None = None,
) -> Label:
    """`shapes` are the inputs' shapes, dtypes and formats, the outputs' shapes and formats, and the HF32 flag."""
    dims, types, formats, outputs, output_formats, hf32 = shapes or [None] * 6
    # In aclnnMatmul_CastAiCore_Cast the last part is the kernel; the first is the call that launched it.
    own_name = name.rpartition("_")[2] if name.startswith("aclnn") else name
    op_type = own_name if (op_type or "") in NOTHING else op_type or ""
    kind = kind_by(WORDS, op_type) or kind_by(WORDS, own_name)
    label = Label(name, "kernel", kind=kind or ("communication" if core in COMMUNICATION_CORES else None))
    label.core = core
    if label.kind == "communication":
        label.transfer = transfer or Transfer(collective_in(name))
    elif inputs := _shapes(dims):
        label.dims, label.types = inputs, _entries(types)
        # Where the profile does not tell, torch_npu's default holds: HF32 for convolutions alone.
        uses_hf32 = hf32 == "YES" if hf32 in ("YES", "NO") else op_type.startswith("Conv")
        label.task = Task(op_type, _entries(formats), _shapes(outputs), _entries(output_formats), uses_hf32)
    return label


@lru_cache(maxsize=4096)
def operator_label(name: str, dims: str | None, types: str | None) -> Label:
    """torch_npu records no strides and no values."""
    return Label(name, "operator", _shapes(dims) if types else None, _entries(types) or None)
