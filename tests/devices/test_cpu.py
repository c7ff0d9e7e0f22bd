import pytest
import torch

from runner.devices.cpu import Cpu, room_in_cgroups

MEBIBYTE = 2**20


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_a_limit_above_the_processs_own_group_counts(tmp_path):
    usage = {"memory.current": "600\n", "memory.stat": "anon 500\ninactive_file 100\n"}
    write(tmp_path / "job", {"memory.max": "1000\n", **usage})
    write(tmp_path / "job/step", {"memory.max": "max\n", **usage})
    write(tmp_path, {"cgroup": "0::/job/step\n"})
    assert list(room_in_cgroups(tmp_path / "cgroup", tmp_path)) == [500]


def test_a_version_1_container_sees_its_limit_at_the_top(tmp_path):
    files = {"memory.limit_in_bytes": "1000", "memory.usage_in_bytes": "300", "memory.stat": "total_inactive_file 50"}
    write(tmp_path / "memory", files)
    write(tmp_path, {"cgroup": "5:cpu,cpuacct:/\n4:memory:/docker/abc\n"})
    assert list(room_in_cgroups(tmp_path / "cgroup", tmp_path)) == [750]


def test_peak_memory_sees_what_was_freed_and_forgets_it_at_a_reset():
    cpu = Cpu()
    assert cpu.peak_memory() is None
    cpu.empty_cache()
    cpu.reset_peak_memory()
    before = cpu.peak_memory()
    torch.ones(64 * MEBIBYTE, dtype=torch.uint8)
    assert cpu.peak_memory() - before == pytest.approx(64 * MEBIBYTE, abs=8 * MEBIBYTE)
    cpu.reset_peak_memory()
    assert cpu.peak_memory() - before < 8 * MEBIBYTE
