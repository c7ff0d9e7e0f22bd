"""What a model's lines of the timeline add up to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from runner.optimize.compile.timeline import Line
from runner.optimize.compile.watch import PROOF, RECOMPILES, SPANS, Watcher
from runner.results.records import Compilation, GraphBreak
from runner.torch_private import UNAVAILABLE


def summarise(choice: Compilation, lines: Sequence[Line], watcher: Watcher, is_sharded: bool) -> Compilation:
    """The choice of a strategy with its outcome. What the watcher did not see stays None."""

    def of(*events: str) -> list[Line]:
        return [line for line in lines if line["event"] in events and line["phase"] in ("after", "instant")]

    loads = of("compiler_manager_load", "aot_cache_load")
    hits = [line for line in loads if line.get("load_result") == "hit"]
    breaks = Counter((line["reason"], line["where"]) for line in of("graph_break"))
    eager = [f"{line['function']} ({line['where']}) runs eagerly: {line['reason']}" for line in of("eager_frame")]
    # Sharding keeps its own hooks out of the graph in this way.
    if not is_sharded:
        eager += [f"a call at {where} runs eagerly: {why}" for why, where in breaks if "compiler.disable" in why]
    eager += [f"piece {line['graph_index']} runs eagerly: {line['reason']}" for line in of("fallback")]
    record = replace(
        choice,
        graphs=len(of("compiler_manager_compile")) or sum(line["event"] == "aot_cache_load" for line in hits),
        breaks=[GraphBreak(why, where, count) for (why, where), count in breaks.items()],
        eager_callers=list(dict.fromkeys(f"{line['function']} ({line['where']})" for line in of("eager_caller"))),
        recompiles=len(of("recompile")) if watcher.sees(RECOMPILES) else None,
        fallbacks=list(dict.fromkeys(eager)),
    )
    if problems := record.fallbacks or ([] if record.graphs else ["Dynamo captured no graph"]):
        more = f" (and {len(problems) - 1} more)" if problems[1:] else ""
        record.compiled, record.reason = False, problems[0] + more
    elif watcher.sees(PROOF) and (watcher.follows_breaks or not breaks):
        record.compiled = True
    else:
        cause = UNAVAILABLE.get(PROOF, "this torch does not tell what its graph breaks leave eager")
        record.reason = f"it is not known whether any code was left eager: {cause}"
    if watcher.sees(SPANS):
        record.kernels = sum(line.get("kernels", 0) for line in lines) if choice.backend == "inductor" else None
        record.cache_hits, record.cache_misses = len(hits), len(loads) - len(hits)
        record.cache_miss_reasons = dict(Counter(line["reason"] for line in loads if line.get("load_result") == "miss"))
    return record
