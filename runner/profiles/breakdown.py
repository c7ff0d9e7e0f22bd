"""Where the time of one profiled step went."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

from runner.devices.base import Kernel
from runner.pipeline import Facts

MOST_ROWS = 30
# In this order: attention's kernels and fused collectives also carry the words of a matrix product.
WORDS = {
    "communication": re.compile(r"c10d|gloo:|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all"),
    "attention": re.compile(r"(attention|attn)(?!_(inputs?|outputs?|proj|norm|mask|bias))"),
    "matmul": re.compile(r"matmul|gemm|convolution|conv\dd|addmv|rnn|(::|_)(add|b|addb|baddb)?mm(_|$)|::(mv|v?dot)$"),
}
# Inductor names a fused kernel after the operators around it, though it holds only their elementwise parts.
ELEMENTWISE = re.compile(r"^(triton_(poi|red|per|unk)|cpp)_fused")
# The operators that `scaled_dot_product_attention` comes down to. A custom op keeps its own row, whatever its name.
ATTENTION_KERNELS = re.compile(r"aten::_(scaled_dot_product|flash|efficient|cudnn)\w*attention\w*|npu::\w*attention\w*")


@cache
def _kind_from_words(name: str, operator: str | None) -> str:
    if ELEMENTWISE.match(name):
        return "other"
    # A custom op may launch kernels of several kinds, so only torch's own operators speak for theirs.
    texts = [name.lower(), operator if operator and operator.startswith(("aten::", "c10d")) else ""]
    return next((kind for kind, words in WORDS.items() if any(words.search(text) for text in texts)), "other")


def kind_of(kernel: Kernel) -> str:
    return kernel.kind or _kind_from_words(kernel.name, kernel.operator)


def split_time(kernels: Sequence[Kernel], step_seconds: float) -> dict[str, float]:
    """Each moment counts once, so the parts sum to the step. Communication counts where no compute hides it."""
    split = dict.fromkeys(("matmul", "attention", "other", "communication"), 0.0)
    computing = [kernel for kernel in kernels if kind_of(kernel) != "communication"]
    for kernel, seconds in _without_overlap(computing):
        split[kind_of(kernel)] += seconds
    busy = sum(seconds for _, seconds in _without_overlap(kernels))
    if len(computing) < len(kernels):
        split["communication"] = max(0.0, busy - sum(split.values()))
    return {**split, "idle": max(0.0, step_seconds - busy)}


def _without_overlap(kernels: Sequence[Kernel]) -> Iterable[tuple[Kernel, float]]:
    reached = float("-inf")
    for kernel in kernels:
        end = kernel.start + kernel.seconds
        yield kernel, max(0.0, end - max(reached, kernel.start))
        reached = max(reached, end)


def break_down(kernels: Sequence[Kernel], step_seconds: float, counted: dict[str, Facts]) -> Facts:
    """`counted` is the FLOP count's `by_operator`."""
    by_name: dict[str, list[Kernel]] = defaultdict(list)
    by_operator: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        by_name[kernel.name].append(kernel)
        by_operator[_as_counted(kernel.operator, counted) if kernel.operator else kernel.name].append(kernel)
    # Compiling may merge, split or rename operators. The count then describes other work than this time does.
    renamed = {kind_of(kernel) for name in by_operator.keys() - counted.keys() for kernel in by_operator[name]}

    def operator_row(name: str, group: list[Kernel]) -> Facts:
        calls = len({kernel.call for kernel in group} - {None}) or len(group)
        shares_its_work = any(kind_of(kernel) in renamed - {"other"} for kernel in group)
        count = counted[name] if not shares_its_work and counted.get(name, {}).get("calls") == calls else {}
        return {**_row(name, group), "calls": calls, "flops": count.get("flops"), "bytes": count.get("bytes")}

    split = split_time(kernels, step_seconds)
    return {
        "seconds": sum(split.values()),
        "split": split,
        "operators": _longest(operator_row(name, group) for name, group in by_operator.items()),
        "kernels": _longest({**_row(name, group), "kind": kind_of(group[0])} for name, group in by_name.items()),
    }


def _as_counted(operator: str, counted: dict[str, Facts]) -> str:
    """The count has one name for attention, whichever kernel serves it."""
    if operator in counted or not ATTENTION_KERNELS.fullmatch(operator):
        return operator
    name = "aten::scaled_dot_product_attention" + ("_backward" if re.search("backward|grad", operator) else "")
    return name if name in counted else operator


def _row(name: str, group: list[Kernel]) -> Facts:
    return {"name": name, "calls": len(group), "seconds": sum(kernel.seconds for kernel in group)}


def _longest(rows: Iterable[Facts]) -> list[Facts]:
    return sorted(rows, key=lambda row: -row["seconds"])[:MOST_ROWS]
