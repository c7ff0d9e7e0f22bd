"""The `mfu_bench` fixture, for kernel authors' own tests. Switch it on with `pytest -p runner.pytest_plugin`."""

from typing import Any

import pytest

from runner.pytest_plugin.plugin import BenchPlugin
from runner.stages.benchmark import MODES
from runner.stages.workload.operators import LEVELS
from runner.verbs import users_path


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("mfu-runner").addoption
    names: Any = {"action": "extend", "type": lambda text: text.split(",")}
    add("--mfu-mode", choices=MODES, help="how to time; default: kernel")
    add("--mfu-level", choices=LEVELS, help="default: core")
    add("--mfu-warmup", type=int, metavar="N", help="calls before the first sample; default: until steady")
    add("--mfu-iters", "--mfu-iter", type=int, metavar="N", help="samples; default: until the median is known to 1%%")
    add("--mfu-metrics", **names, help="repeatable; default: those of the operator's family")
    add("--mfu-dtypes", **names, help="repeatable; default: those of the operator")
    add("--mfu-shape-file", metavar="FILE", help="shapes, in FlagGems' format")
    add("--mfu-record", choices=("none", "log"), help="log also writes FlagGems' record log")
    add("--mfu-parallel", type=int, metavar="N", help="spread the cases over N devices")
    add("--mfu-query", action="store_true", help="print names and shapes, and time nothing")
    add("--mfu-collect-marks", type=users_path, metavar="FILE", help="write each test's marks as YAML, and run nothing")
    add("--mfu-device", default="auto", help="auto, cpu, cuda or npu")
    add("--mfu-output", type=users_path, metavar="DIR", help="default: a new folder under outputs/")
    add("--mfu-shard", type=int, help="(set by --mfu-parallel for its workers)")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "mfu(recommended_shapes, shape_desc): the shapes that mfu_bench runs")
    config.pluginmanager.register(BenchPlugin(config), "mfu-bench")
