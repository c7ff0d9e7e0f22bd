"""What a case's lines of the timeline add up to."""

from collections import Counter
from collections.abc import Sequence

from runner.pipeline import Facts

LOADS = ("compiler_manager_load", "aot_cache_load")


def summarise(lines: Sequence[Facts], sharded: bool) -> Facts:
    done = [line for line in lines if line["phase"] in ("after", "instant")]

    def of(*events: str) -> list[Facts]:
        return [line for line in done if line["event"] in events]

    loads = of(*LOADS)
    hits = [line for line in loads if line.get("load_result") == "hit"]
    graphs = len(of("compiler_manager_compile")) or sum(line["event"] == "aot_cache_load" for line in hits)
    breaks = Counter((line["reason"], line["where"]) for line in of("graph_break"))
    left_eager = [f"{line['function']} ({line['where']}) runs eagerly: {line['reason']}" for line in of("eager_frame")]
    # Sharding keeps its own hooks out of the graph in this way.
    if not sharded:
        left_eager += [f"a call at {where} runs eagerly: {why}" for why, where in breaks if "compiler.disable" in why]
    fallbacks = [f"piece {line['graph_index']} runs eagerly: {line['reason']}" for line in of("fallback")]
    problems = list(dict.fromkeys([*left_eager, *fallbacks])) or ([] if graphs else ["Dynamo captured no graph"])
    return {
        "compiled": not problems,
        "reason": problems[0] + (f" (and {len(problems) - 1} more)" if problems[1:] else "") if problems else None,
        "graphs": graphs,
        "kernels": sum(line.get("kernels", 0) for line in done),
        "breaks": [{"reason": why, "where": where, "count": count} for (why, where), count in breaks.items()],
        "eager_callers": list(dict.fromkeys(f"{line['function']} ({line['where']})" for line in of("eager_caller"))),
        "recompiles": len(of("recompile")),
        "cache_hits": len(hits),
        "cache_misses": len(loads) - len(hits),
        "cache_miss_reasons": dict(Counter(line.get("reason") for line in loads if line.get("load_result") == "miss")),
        "fallbacks": list(dict.fromkeys([*left_eager, *fallbacks])),
    }
