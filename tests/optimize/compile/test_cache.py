import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from runner import caches
from runner.stages.compile import CompileStage
from runner.stages.compile.set_up import compiling
from tests.optimize.compile.helpers import events, on, succeeded

CUSTOM_OP = """
import torch

@torch.library.custom_op("mfu_test_cache::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * {factor}

double.register_fake(torch.empty_like)
double.register_autograd(lambda context, gradient: gradient * {factor})

def build(device, dtype):
    return (lambda x: double(x)), (torch.ones(8, dtype=dtype),)
"""


@pytest.fixture
def compile_in(run_here, tmp_path):
    return lambda workload, *overrides, step="forward": run_here(
        *on(workload, step, "inductor"), f"compile.cache_dir={tmp_path / 'cache'}", *overrides
    )


def files_in(outcome, pattern):
    return [path for path in Path(outcome.facts("compile")["cache_folder"]).glob(pattern) if path.is_file()]


def test_the_shared_cache_is_private_and_under_the_users_cache_folder(run_here, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = tmp_path / "mfu-runner" / "compile"
    folder.mkdir(parents=True, mode=0o777)
    assert Path(run_here(*on("product", backend="inductor")).facts("compile")["cache_folder"]).parent == folder
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_cache_folder_that_cannot_be_made_is_bad_input(run_here, tmp_path):
    (tmp_path / "file").touch()
    outcome = run_here(*on("product"), f"compile.cache_dir={tmp_path / 'file'}")
    assert outcome.exit_status == 2
    assert "compile.cache=cold" in outcome.result["error"]["message"]


def test_a_cold_cache_is_asked_and_written_but_holds_nothing(compile_in):
    succeeded(compile_in("product"))
    outcome = compile_in("product", "compile.cache=cold")
    assert [succeeded(outcome)[key] for key in ("cache", "cache_hits", "cache_misses")] == ["cold", 0, 2]
    assert {line["store_result"] for line in events(outcome, "compiler_manager_cache_store")} == {"stored"}
    assert outcome.facts("compile")["fresh_process"] is False


def test_the_cache_keeps_what_fits_and_a_run_is_right_after_an_eviction(compile_in, tmp_path):
    old, new = (Path(compile_in(name).facts("compile")["cache_folder"]) for name in ("in_place", "product"))
    room = 1.2 * sum(512 * path.stat().st_blocks for path in new.rglob("*")) / 2**30
    assert succeeded(compile_in("product", f"compile.cache_gib={room:.9f}"))["cache_misses"] == 0
    assert (old.exists(), new.exists()) == (False, True)
    assert succeeded(compile_in("in_place", "compile.cache_gib=0"))["cache_hits"] == 0
    assert list(old.parent.iterdir()) == []


def test_a_failure_that_is_not_the_caches_starts_no_new_one(compile_in, tmp_path, monkeypatch):
    folder = Path(compile_in("product").facts("compile")["cache_folder"])
    with monkeypatch.context() as patched:
        patched.setattr("runner.devices.cpu.Cpu.peak_memory", lambda _: 1 / 0)
        assert compile_in("product").exit_status == 1
    assert list(folder.parent.iterdir()) == [folder]


def test_a_corrupt_entry_is_a_miss_with_a_reason(compile_in):
    for entry in files_in(compile_in("product"), "inductor/aotautograd/**/*"):
        entry.write_bytes(entry.read_bytes().replace(b"float", b"flaot") + b".")
    second, third = compile_in("product"), compile_in("product")
    line = events(second, "compiler_manager_load")[0]
    assert (line["load_result"], line["reason"], line["detail"]) == (
        "miss",
        "cache_entry_load_miss",
        "the entry is corrupt",
    )
    assert succeeded(second)["cache_miss_reasons"] == {"cache_entry_load_miss": 1}
    assert succeeded(third)["cache_misses"] == 0


def test_damaged_kernel_files_start_a_new_cache(compile_in):
    first = compile_in("sine")
    libraries = files_in(first, "**/*.so")
    assert libraries
    for library in libraries:
        # A new file, since this process has the old one mapped.
        whole = library.read_bytes()
        library.unlink()
        library.write_bytes(whole[: len(whole) // 4])
    # The loader would answer from memory under the same path.
    folder = Path(first.facts("compile")["cache_folder"])
    folder.rename(caches.next_generation(folder))
    second, third = compile_in("sine"), compile_in("sine")
    assert "is cut short" in succeeded(second)["cache_damage"]
    assert succeeded(third)["cache_misses"] == 0


# The forward and the backward from Inductor's cache, and for aot the traced graph too.
@pytest.mark.parametrize(("strategy", "warm"), [("whole", 2), ("aot", 3)])
def test_an_edited_backward_is_never_served_from_the_cache(compile_in, tmp_path, strategy, warm):
    source = tmp_path / "edited_op.py"
    for factor, hits in ((2, 0), (2, warm), (3.0, 0)):
        source.write_text(CUSTOM_OP.format(factor=factor))
        for name in [name for name in sys.modules if name.startswith("edited_op")]:
            del sys.modules[name]
        facts = compile_in(f"{source}:build", f"compile.strategy={strategy}", step="backward").case["compile"]
        assert (facts["check"]["passed"], facts["cache_hits"]) == (True, hits)


def test_the_key_follows_what_torch_does_not_see(make_run, monkeypatch, tmp_path):
    from torch._inductor.decomposition import fast_random_decomps

    def key_of(run):
        with compiling(CompileStage(backend="eager", cache="cold"), run, tmp_path) as (compiler, _):
            return compiler.key

    run = make_run()
    seen = [key_of(run)]
    assert key_of(run) == seen[0]
    run.code_keys["my_op"] = "a hash"
    seen.append(key_of(run))
    run.settings.dtype.math = "fp16"
    seen.append(key_of(run))
    monkeypatch.setattr(type(run.device), "name", "another chip")
    seen.append(key_of(run))
    monkeypatch.setitem(fast_random_decomps(), torch.ops.aten.sin.default, lambda x: x)
    seen.append(key_of(run))
    assert len(set(seen)) == len(seen)


def test_runs_at_once_share_the_cache_and_a_later_one_traces_nothing(run_command, tmp_path):
    overrides = [
        *on("product", "backward", "inductor"),
        f"compile.cache_dir={tmp_path / 'cache'}",
        "compile.strategy=aot",
    ]
    command = [sys.executable, "-m", "runner", "device=cpu", *overrides]
    runs = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    # In a process of its own, since what other tests have imported into this one is part of the key.
    facts = succeeded(run_command("device=cpu", *overrides))
    assert (facts["cache_hits"], facts["cache_misses"]) == (1, 0)
    assert "trace" not in facts["seconds_by_phase"]
