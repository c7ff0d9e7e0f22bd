"""Whether attention was given a whole mask tensor, which keeps its kernel from skipping hidden pairs."""

import re

from runner.analysis.timeline import generated_code
from runner.results.files import RunFiles
from runner.results.result import CaseResult, Result

FORWARD_CALL = re.compile(r"torch\.ops\.aten\._scaled_dot_product_(?!\w*backward)\w+\.default\((.*)\)$", re.M)
OUR_ATTENTION = re.compile(r"torch\.ops\.mfu_runner\.\w*attention\.")
"""It skips what a mask hides."""
BRACKETED = re.compile(r"\([^()]*\)")
CONSTANT = re.compile(r"None|True|False|[\d.e-]+|\w+=.*")


def has_dense_mask(case: CaseResult, result: Result, files: RunFiles) -> bool:
    """Tracing can add a mask that eager code never builds, so the generated code is asked before the count."""
    programs = list(generated_code(case, result, files))
    calls = [call for program in programs for call in FORWARD_CALL.findall(program)]
    if calls or any(OUR_ATTENTION.search(program) for program in programs):
        return any(map(_passes_mask, calls))
    return bool(case.flops and case.flops.has_dense_mask)


def _passes_mask(arguments: str) -> bool:
    """Each fused attention operator takes its mask by name, or next after the query, key and value."""
    while (flatter := BRACKETED.sub("", arguments)) != arguments:
        arguments = flatter
    fourth = arguments.split(", ")[3:4]
    by_name = re.search(r"\battn_(mask|bias)=(?!None)", arguments)
    return bool(by_name or (fourth and not CONSTANT.fullmatch(fourth[0])))
