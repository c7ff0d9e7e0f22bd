import hashlib
import json
import re
import subprocess
import sys

import pytest
import torch

from runner.optimize.compile.timeline import Timeline
from runner.optimize.compile.timeline_files import TimelineFiles
from runner.pipeline import UndoLog
from runner.stages.compile import CompileStage
from runner.stages.compile.set_up import compiling
from runner.torch_private import find
from runner.torch_private.intercept import CALLS, can_intercept
from tests.optimize.compile.helpers import WORKLOADS, events, on, succeeded, timeline


def story(outcome):
    return [(line["event"].removeprefix("compiler_"), line["phase"]) for line in timeline(outcome)]


def around(event, *inner):
    return [(event, "before"), *inner, (event, "after")]


def test_only_the_work_that_happened_is_told(run_here, tmp_path):
    cold, warm = (run_here(*on("sine", backend="inductor"), f"compile.cache_dir={tmp_path}") for _ in range(2))
    # torch asks and fills two caches: one for the graph with its backward, one for each of Inductor's graphs.
    load, store = around("manager_load"), around("manager_cache_store")
    assert story(cold) == around("manager_compile", *load, *load, *around("compile"), *store, *store)
    assert story(warm) == around("manager_compile", *load)
    assert [line["index"] for line in timeline(cold)] == list(range(12))

    assert {line["reason"] for line in events(cold, "compiler_manager_load")} == {"entry_not_found"}
    assert {line["store_result"] for line in events(cold, "compiler_manager_cache_store")} == {"stored"}
    (compiled,), (loaded,) = events(cold, "compiler_compile"), events(warm, "compiler_manager_load")
    assert compiled["key"] == events(cold, "compiler_manager_load")[1]["cache_key"]
    assert (compiled["graph_index"], compiled["cache_handle_available"]) == (0, True)
    assert (loaded["load_result"], loaded["reason"], loaded["cache_has_entry"]) == ("hit", "cache_hit", True)
    for outcome, line in ((cold, compiled), (warm, loaded)):
        assert line["files"][0].endswith("/inductor_output.py")
        assert "sin" in (outcome.stage_folder("compile") / line["files"][0]).read_text()
    counts = [[succeeded(run)[key] for key in ("kernels", "cache_hits", "cache_misses")] for run in (cold, warm)]
    assert counts == [[1, 0, 2], [1, 1, 0]]


def test_a_store_is_skipped_when_caches_are_off(run_here):
    with torch._inductor.config.patch(fx_graph_cache=False):
        outcome = run_here(*on("product", backend="inductor"))
    assert [(line["store_result"], line["reason"]) for line in events(outcome, "compiler_manager_cache_store")] == [
        ("skipped", "cache_disabled")
    ]


def test_the_traces_are_as_perfetto_and_tlparse_read_them(run_here):
    folder = run_here(*on("sine")).stage_folder("compile")
    spans = json.loads((folder / "perfetto.json").read_text())
    for name in ("compiler_manager_compile", "dynamo"):
        begin, end = (span for span in spans if span["name"] == name)
        assert (begin["ph"], end["ph"]) == ("B", "E")
        assert 0 < end["ts"] - begin["ts"] < 600e6
    # A record is a glog prefix and JSON, then its payload in lines that start with a tab.
    records = re.findall(
        r"^V\d{4} [\d:.]+ \d+ \S+:\d+\] (\{.*\})\n((?:\t.*\n)*)", (folder / "torch_trace.log").read_text(), re.M
    )
    (graph,) = (record for record in records if "dynamo_output_graph" in record[0])
    payload = "\n".join(line[1:] for line in graph[1].split("\n")[:-1])
    assert json.loads(graph[0])["has_payload"] == hashlib.md5(payload.encode()).hexdigest()
    assert any("str" in json.loads(record) for record, _ in records)


def test_the_structured_trace_can_be_left_out(run_here):
    outcome = run_here(*on("with_break"), "compile.trace=false")
    assert not (outcome.stage_folder("compile") / "torch_trace.log").exists()
    assert len(succeeded(outcome)["breaks"]) == 1


def test_without_the_trace_only_what_proof_and_a_sound_cache_need_is_patched(make_run, tmp_path):
    here = list(filter(can_intercept, CALLS))

    def patched(**settings):
        run = make_run()
        with compiling(CompileStage(backend="eager", cache="cold", **settings), run, tmp_path):
            found = {name for name in here if find(CALLS[name][0]).__code__.co_name == "intercepted"}
        run.undo.unwind()
        return found

    assert patched(trace=False) == {"frame", "graph_break", "recompile", "find_entry", "kernel_load"}
    assert "inductor_run" in patched() == patched(trace=False, resolvers={"compiler_compile": "builtins:id"})


def test_what_only_the_trace_counts_is_unknown_without_it(run_here):
    facts = succeeded(run_here(*on("product", backend="inductor"), "compile.trace=false"))
    assert [facts[key] for key in ("graphs", "recompiles", "kernels", "cache_hits")] == [1, 0, None, None]


def test_a_users_resolvers_add_to_an_event_and_cannot_fail_it(run_here):
    resolvers = f"['{WORKLOADS}:failing_resolver','{WORKLOADS}:describe_graph']"
    outcome = run_here(*on("product"), f"compile.resolvers.compiler_manager_compile={resolvers}")
    succeeded(outcome)
    (line,) = events(outcome, "compiler_manager_compile")
    assert (line["is_callable"], line["resolver_errors"]) == (True, ["failing_resolver: KeyError: 'oops'"])
    assert (outcome.stage_folder("compile") / line["files"][0]).read_text() == "2 inputs"


def test_a_failed_compile_says_why(run_here):
    outcome = run_here(*on("sine", backend=f"{WORKLOADS}:raises"))
    assert (outcome.exit_status, outcome.case["compile"]["compiled"]) == (1, False)
    (line,) = events(outcome, "compiler_manager_compile", "failed")
    assert (line["error_type"], line["error_message"]) == ("ValueError", "this back end compiles nothing")


@pytest.mark.parametrize(
    "resolver", [lambda call: call.attach("../up.txt", ""), lambda call: 3, lambda call: sys.exit()]
)
def test_a_misbehaving_resolver_is_noted(tmp_path, resolver):
    with UndoLog() as undo:
        record = Timeline({"fallback": [resolver]}, TimelineFiles(tmp_path, undo).write)
        record.instant("fallback")
    assert len(record.lines[0]["resolver_errors"]) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["perfetto.json", "timeline.jsonl"]


def test_a_crash_leaves_the_story_so_far(tmp_path):
    code = """if True:
        import os, pathlib
        from runner.pipeline import UndoLog
        from runner.optimize.compile.timeline import Timeline
        from runner.optimize.compile.timeline_files import TimelineFiles
        with Timeline({}, TimelineFiles(pathlib.Path(), UndoLog()).write).span("aot_compile"):
            os._exit(9)
    """
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 9
    assert json.loads((tmp_path / "timeline.jsonl").read_text())["phase"] == "before"
    assert json.loads((tmp_path / "perfetto.json").read_text() + "]")[-1]["name"] == "aot_compile"
