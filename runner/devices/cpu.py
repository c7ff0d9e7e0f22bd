"""The host's processor."""

import ctypes
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import psutil

from runner.devices.base import Budget, Device
from runner.errors import InputError

CGROUPS = Path("/sys/fs/cgroup")
PROCESS = Path("/proc/self")
CPU_INFO = Path("/proc/cpuinfo")
CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
CACHE_BYTES_IF_UNTOLD = 32 * 2**20


class Cpu(Device):
    kind = "cpu"
    is_accelerator = False
    distributed_backend = "gloo"
    operator_budget = Budget(warmup=0.05, sampling=0.04)
    model_budget = Budget(warmup=0.5, sampling=1.0)

    _peak_was_reset = False

    @classmethod
    def count(cls) -> int:
        return 1

    @property
    def torch_device(self) -> str:
        return "cpu"

    @property
    def name(self) -> str:
        import torch

        if hasattr(torch.cpu, "get_capabilities"):
            return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())
        named = re.search(r"^model name\s*: (.+)", CPU_INFO.read_text(), re.MULTILINE)
        return named[1] if named else platform.machine()

    @property
    def identity(self) -> str:
        return "cpu"

    def properties(self) -> dict[str, Any]:
        import torch

        return {"memory": psutil.virtual_memory().total, "threads": torch.get_num_threads()}

    def synchronize(self) -> None:
        pass

    def free_memory(self) -> int:
        return max(0, min([int(psutil.virtual_memory().available), *room_in_cgroups(PROCESS / "cgroup", CGROUPS)]))

    def empty_cache(self) -> None:
        # glibc keeps freed pages, which would hide the next case's peak. Other C libraries have no such call.
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)

    def reset_peak_memory(self) -> None:
        with suppress(OSError):
            (PROCESS / "clear_refs").write_text("5")
            self._peak_was_reset = True

    def peak_memory(self) -> int | None:
        """The resident set's high-water mark less the libraries' own pages, on a kernel that lets us reset it."""
        if not self._peak_was_reset:
            return None
        kibibytes = dict(re.findall(r"(\w+):\s+(\d+) kB", (PROCESS / "status").read_text()))
        return (int(kibibytes["VmHWM"]) - int(kibibytes["RssFile"])) * 1024

    @property
    def cache_bytes(self) -> int:
        sizes = [int(file.read_text().strip().removesuffix("K")) * 1024 for file in CACHES.glob("index*/size")]
        return max(sizes, default=CACHE_BYTES_IF_UNTOLD)

    def capture_graph(self, work: Callable[[], object]) -> Callable[[], object]:
        raise InputError("A CPU has no device graphs. Use benchmark.mode=operator.")

    def profiler_range(self, message: str) -> AbstractContextManager[object]:
        import torch

        return torch.profiler.record_function(message)


def room_in_cgroups(membership: Path, root: Path) -> Iterator[int]:
    """Bytes left under each memory limit above this process. The kernel kills at a limit, whatever the host has."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            top, limit, usage, reclaimable = root, "memory.max", "memory.current", "inactive_file"
        elif "memory" in controllers.split(","):
            top, limit, usage = root / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"
            reclaimable = "total_inactive_file"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (top / level for level in (own, *own.parents)):
            # A level may be hidden from a container, or say "max".
            with suppress(OSError, ValueError):
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield room + int(counters.get(reclaimable, 0))
