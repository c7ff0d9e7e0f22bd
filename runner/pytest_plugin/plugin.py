"""The hooks and the fixture, with the plan that one pytest session runs."""

import itertools
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest
import yaml
from rich.console import Console

from runner.analysis.answers import derive
from runner.config.composer import Composer
from runner.config.plan import make_plan
from runner.devices.detect import find_kind
from runner.devices.lock import lock_folder
from runner.encoding import encodable
from runner.errors import InputError, RunError
from runner.garbage import collections_paused, freeze
from runner.isolation.ledger import claim
from runner.pipeline import Facts
from runner.pipeline.executor import warm_up
from runner.pipeline.plan import Plan
from runner.pipeline.watch import Watch
from runner.pytest_plugin.marks import marks_of, recommended_shapes
from runner.pytest_plugin.records import join_records, record_call
from runner.report.terminal import print_run
from runner.results.outputs import require_no_measurement, write_output
from runner.results.result import Result, result_to_json
from runner.stages.workload.operators import Operator, OperatorWorkload, as_yaml
from runner.undo import UndoLog

SETTINGS = {
    "benchmark": ("mode", "warmup", "iters", "metrics", "record", "parallel"),
    "workload": ("level", "dtypes", "shape_file"),
}


@dataclass
class GivenOperators(OperatorWorkload):
    given: list[Operator] = field(default_factory=list)

    def operators(self, entries: object) -> list[Operator]:
        return self.given


class BenchPlugin:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.options = config, config.option
        fresh = Path("outputs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:6]}_pytest")
        from_xdist = getattr(config, "workerinput", {}).get("mfu_output")
        self.folder = config.invocation_params.dir / (from_xdist or self.options.mfu_output or fresh)
        self.is_worker = from_xdist is not None or self.options.mfu_shard is not None
        self.queried: dict[str, Facts] = {}

    @cached_property
    def plan(self) -> Plan:
        composer = Composer()
        config = composer.settings_of(composer.compose(["workload=operators", f"device={self.options.mfu_device}"]))
        config["workload"]["ops"] = ["all"]  # Each test names its own, so the shape file must not choose.
        for stage, keys in SETTINGS.items():
            config[stage] |= {key: value for key in keys if (value := getattr(self.options, f"mfu_{key}")) is not None}
        return make_plan(config | {"pipeline": ["workload", "flops", "compile", "benchmark"]}, composer.presets)

    def pytest_sessionstart(self) -> None:
        try:
            if self.plan.shards > 1 and self.plan.shards > (count := find_kind(self.plan.settings.device).count()):
                raise InputError(f"--mfu-parallel={self.plan.shards} needs as many devices, and {count} are here.")
            if self.config.pluginmanager.has_plugin("dsession") and (self.plan.shards > 1 or self.only_lists):
                raise InputError("--mfu-parallel, --mfu-query and --mfu-collect-marks do not go with xdist's -n.")
            lock_folder()
            if self.options.mfu_collect_marks:
                require_no_measurement(self.options.mfu_collect_marks)
            if self.options.mfu_output and not self.is_worker:
                claim(self.folder)
        except InputError as error:
            raise pytest.UsageError(str(error)) from error

    @collections_paused()
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Import before any test has made garbage, so that the collector need never walk torch again."""
        if any(map(_uses_fixture, session.items)) and not (self.only_lists or self.options.collectonly):
            with UndoLog() as undo, suppress(RunError):  # Each test then fails with it.
                self.plan.set_environment(undo)
                warm_up(self.plan, Watch(), stages_too=False)
            freeze()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["mfu_output"] = str(self.folder)

    @property
    def only_lists(self) -> bool:
        return bool(self.options.mfu_query or self.options.mfu_collect_marks)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if path := self.options.mfu_collect_marks:
            write_output(path, yaml.safe_dump([marks_of(item) for item in session.items], sort_keys=False))
            return True
        if self.plan.shards > 1 and not (self.is_worker or self.only_lists or self.options.collectonly):
            self._run_workers()
        return None

    def _run_workers(self) -> None:
        """A test's candidate cannot be sent to another process, so each worker runs the tests on its own share."""
        started = self.config.invocation_params
        command = [sys.executable, "-m", "pytest", *started.args, f"--mfu-output={self.folder}", "--maxfail=0"]
        quiet: Any = {"cwd": started.dir, "stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        workers = [subprocess.Popen([*command, f"--mfu-shard={n}"], **quiet) for n in range(self.plan.shards)]
        try:
            for worker in workers:
                worker.wait()
        finally:
            for worker in workers:
                worker.kill()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self.options.mfu_query and (shapes := recommended_shapes(item)):
            self.queried[item.nodeid] = {"shape_desc": shapes.desc, "shapes": shapes.core}
            pytest.skip("--mfu-query")
        if (self.options.mfu_query or self.options.mfu_shard is not None) and not _uses_fixture(item):
            pytest.skip("it does not use mfu_bench")

    @pytest.fixture
    def mfu_bench(self, request: pytest.FixtureRequest) -> Callable[..., list[Facts]]:
        """Check and time a candidate against an operator, and give the cases as result.json has them."""
        calls = itertools.count()

        def bench(operator: Any, candidate: Any = None, *, step: str = "forward", **fields: Any) -> list[Facts]:
            __tracebackhide__ = True
            if shapes := recommended_shapes(request.node):
                fields.setdefault("shapes", shapes)
            given = [replace(op, candidate=candidate or op.candidate, **fields) for op in _operators(operator)]
            workload = GivenOperators(**{**vars(self.plan.stages["workload"]), "step": step}, given=given)
            if self.options.mfu_query:
                selection = workload.selection(large_too=self.plan.settings.device != "cpu")
                self.queried |= {f"{request.node.nodeid} {each.operator.name}": each.listing() for each in selection}
                pytest.skip("--mfu-query")
            stages = {**self.plan.stages, "workload": workload}
            if all(each.candidate for each in given):
                del stages["compile"]
            plan, call = replace(self.plan, stages=stages), f"{request.node.nodeid}#{next(calls)}"
            return _cases_if_passed(record_call(plan, self.folder, call, self.options.mfu_shard))

        return bench

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.queried:
            terminalreporter.section("mfu-runner")
            terminalreporter.write(as_yaml(self.queried))
        if not self.is_worker and (result := join_records(self.plan, self.folder)):
            console = Console()
            with console.capture() as captured:
                print_run(result, self.folder, console)
            terminalreporter.section("mfu-runner")
            terminalreporter.write(encodable(captured.get(), console.encoding))


def _operators(operator: Any) -> list[Operator]:
    if isinstance(operator, str):
        return OperatorWorkload(ops=[operator]).operators({})
    if isinstance(operator, Operator):
        return [operator]
    return [Operator(getattr(operator, "__name__", type(operator).__name__), operator)]


def _cases_if_passed(record: Result) -> list[Facts]:
    __tracebackhide__ = True
    if record.status == "interrupted":
        raise KeyboardInterrupt
    # Analysis fails a case too, as for a rate above the peak.
    derive(record)
    if failures := [f"{case.name}: {case.reason}" for case in record.cases if case.status == "failed"]:
        pytest.fail("\n".join(failures), pytrace=False)
    if record.error:
        pytest.fail(record.error.message, pytrace=False)
    if record.cases and all(case.status == "skipped" for case in record.cases):
        pytest.skip(record.cases[0].reason or "")
    return list(result_to_json(record)["cases"])


def _uses_fixture(item: pytest.Item) -> bool:
    return "mfu_bench" in getattr(item, "fixturenames", ())
