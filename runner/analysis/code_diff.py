"""How the code generated for the two sides of a pair differs."""

import re
from dataclasses import dataclass
from difflib import unified_diff
from itertools import islice

from runner.analysis.comparison import Pair, Timed
from runner.analysis.timeline import generated_code

# difflib is quadratic on code as repetitive as this.
MOST_LINES_COMPARED = 1200
MOST_LINES_SHOWN = 400
KERNEL = re.compile(r"^(\w+?)(?:_\d+)? = async_compile\.|\b(extern_kernels\.\w+)\(|= torch\.ops\.([\w.]+)\(", re.M)
# What differs between two compiles of one program: comments, cache paths and hashes.
INCIDENTAL = re.compile(r"^\s*#(?:\s.*)?$|/\S*/[a-z0-9]{40,}\S*|\b[A-Za-z0-9]{40,}\b", re.M)


@dataclass
class CodeDifference:
    kernels_only_in_a: list[str]
    kernels_only_in_b: list[str]
    diff: str
    """Empty where the code is the same."""


def code_difference(pair: Pair) -> CodeDifference | None:
    """None unless both sides kept their code."""
    a, b = _programs(pair.a), _programs(pair.b)
    if not a or not b:
        return None
    kernels_a, kernels_b = _kernels(a), _kernels(b)
    lines_a, lines_b = (
        [line for program in ours if program not in theirs for line in program.splitlines() if line.strip()]
        for ours, theirs in ((a, b), (b, a))
    )
    return CodeDifference(sorted(kernels_a - kernels_b), sorted(kernels_b - kernels_a), _diff(lines_a, lines_b, pair))


def _programs(side: Timed) -> list[str]:
    programs = generated_code(side.case, side.run.record, side.run)
    return list(dict.fromkeys(INCIDENTAL.sub("", program) for program in programs))


def _kernels(programs: list[str]) -> set[str]:
    return {"".join(groups) for program in programs for groups in KERNEL.findall(program)}


def _diff(a: list[str], b: list[str], pair: Pair) -> str:
    alike = next((index for index, (ours, theirs) in enumerate(zip(a, b, strict=False)) if ours != theirs), 0)
    start = max(0, alike - 1)
    end = start + MOST_LINES_COMPARED
    changes = unified_diff(a[start:end], b[start:end], pair.a.side.name, pair.b.side.name, n=1, lineterm="")
    # Line numbers would count the comments that were dropped, so a hunk's heading gives none.
    shown = ["@@" if line.startswith("@@") else line for line in islice(changes, MOST_LINES_SHOWN)]
    if shown and (len(shown) == MOST_LINES_SHOWN or max(len(a), len(b)) > end):
        shown.append("@@ cut short: the whole files are in the compile stage's folder")
    return "\n".join(shown)
