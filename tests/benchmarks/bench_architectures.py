"""Every causal language model of the installed transformers, counted under each back end that it supports."""

from tests.benchmarks.harness import Comparison
from tests.flops.architectures import MODEL_TYPES, survey


def measure(device):
    surveys = [survey(model_type) for model_type in MODEL_TYPES]
    for each in surveys:
        if each.problem:
            print(f"{each.model_type}: {each.problem}")
        for way, cause in each.refusals.items() if each.counts else ():
            print(f"{each.model_type}, {way} only: refused: {cause}")
    wrong = sum(bool(each.problem and each.counts and not each.uncounted) for each in surveys)
    missed = 100 * sum(bool(each.problem) for each in surveys) / len(surveys)
    yield Comparison(f"of {len(surveys)} architectures, refused or not fully counted", missed, unit="%", target=5)
    yield Comparison("architectures whose back ends count differently", wrong, unit="", target=0)
