"""What counting and timing add for prefill, decode and generate steps."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from runner.results.records import Count, Pass, TokenTimes
from runner.results.steps import thinned
from runner.results.sums import summed
from runner.undo import UndoLog
from runner.workloads.instance import Instance

LATENT_EXPANSION = "kv_b_proj"
EXPANDS_AGAIN = (
    "transformers expands the whole latent cache for each token. The model FLOPs count that once for a token, "
    "and the hardware FLOPs each time."
)


def tokens_of(instance: Instance) -> int | None:
    """How many go through the model in a prefill or decode step."""
    prompt = instance.prompt
    return None if prompt is None else len(prompt) if instance.kind == "decode" else prompt.numel()


def watch_expansions(instance: Instance, undo: UndoLog) -> dict[str, int]:
    """A decode step fills this with the FLOPs that each latent attention spends on the tokens in its cache."""
    expansions: dict[str, int] = {}

    def note(path: str, module: Any, given: tuple[Any, ...]) -> None:
        rows = given[0].numel() // module.in_features - (tokens_of(instance) or 0)
        expansions[path] = 2 * rows * module.in_features * module.out_features

    model: Any = instance.module
    for path, module in model.named_modules(prefix=type(model).__name__) if instance.kind == "decode" else ():
        if path.endswith(LATENT_EXPANSION):
            undo.enter(module.register_forward_pre_hook(partial(note, path)))
    return expansions


def without_expanding_again(counted: Count, expansions: dict[str, int]) -> Count:
    if not (again := sum(expansions.values())):
        return counted
    operator = max(counted.by_operator, key=lambda name: (name == "aten::mm", counted.by_operator[name].flops))
    row, dtype = counted.by_operator[operator], max(counted.by_dtype, key=counted.by_dtype.__getitem__)
    return replace(
        counted,
        model=counted.model - again,
        full_square=counted.full_square and counted.full_square - again,
        by_dtype=dict(Counter(counted.by_dtype) - Counter({dtype: again})),
        by_module=dict(Counter(counted.by_module) - Counter(expansions)),
        by_operator=counted.by_operator | {operator: replace(row, flops=row.flops - again)},
        notes=[*counted.notes, EXPANDS_AGAIN],
    )


def count_of_request(parts: Sequence[tuple[Count, float]]) -> Count:
    """From its prefill and then its decode steps. Each of them reads the weights anew."""
    (prefill, _), *decodes = parts
    tokens = round(sum(times for _, times in decodes))
    moved = round(sum((count.unavoidable_bytes or 0) * times for count, times in decodes))
    mean = summed([(count, times / tokens) for count, times in decodes])
    total = summed(parts)
    is_hardware_known = all(count.hardware is not None for count, _ in parts)
    return replace(
        total,
        hardware=total.hardware if is_hardware_known else None,
        unavoidable_bytes=(prefill.unavoidable_bytes or 0) + moved,
        counted_on=parts[-1][0].counted_on,
        passes={
            "prefill": Pass(prefill.by_dtype, prefill.unavoidable_bytes),
            "decode": Pass(mean.by_dtype, moved // tokens, tokens),
        },
    )


def token_times(requests: Iterable[Sequence[float]]) -> TokenTimes:
    """Each request has the time from its start to each of its tokens."""
    stamps = list(requests)
    between = [later - earlier for request in stamps for earlier, later in pairwise(request)]
    # Sorted, since thinning could else fall in step with the requests, and keep the same few positions of each.
    return TokenTimes(thinned([request[0] for request in stamps]), thinned(sorted(between)))
