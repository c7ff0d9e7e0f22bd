"""Ascend NPUs, through torch_npu."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from runner.analysis.peaks import at_clock
from runner.devices import npu_smi, npu_stack
from runner.devices.accelerator import Accelerator
from runner.errors import InputError, NoCompilerError, first_cause
from runner.results.presets import Preset
from runner.torch_private import UNAVAILABLE
from runner.undo import UndoLog

VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"
UNSEEN = f"torch_npu sees no NPU. Check `npu-smi info`, the driver and {VISIBLE_DEVICES}."
# msprof-analyze's operator_mfu recipe reads ranges of this form from this domain.
FLOPS_RANGE, FLOPS_DOMAIN = re.compile(r"\d+-"), "mfu_flops"

log = logging.getLogger(__name__)


class Npu(Accelerator):
    kind = "npu"
    distributed_backend = "hccl"
    # A child hangs once the parent has touched the chip, and the driver promises nothing before that.
    ever_forks = False

    @classmethod
    def count(cls) -> int:
        if find_spec("torch_npu") is None:
            return 0
        visible = _visible_devices()
        try:
            found = int(import_module("torch_npu").npu.device_count())
        except Exception as error:
            raise InputError(
                f"torch_npu is installed but does not load: {first_cause(error)}\n"
                "Source CANN's set_env.sh, and use the CPU build of torch with torch_npu of the same version. "
                "`python -m runner doctor` checks both; device=cpu measures the CPU."
            ) from error
        if not found:
            # It would load its back end for a CPU compile too.
            import_module("torch_npu.utils._dynamo").disable_register_inductor_npu()
            if visible != []:
                log.warning(UNSEEN)
        return found

    @classmethod
    def why_unusable(cls) -> str | None:
        if _visible_devices() == []:
            return None
        unseen = f"{UNSEEN} device=cpu measures the CPU." if npu_stack.has_driver() else None
        return npu_stack.why_no_torch_npu() or unseen

    @classmethod
    def stay_out(cls) -> None:
        """Once loaded, torch_npu changes how every device compiles; torch and transformers both load it unasked."""
        if "torch_npu" not in sys.modules and find_spec("torch_npu"):
            os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
            modules: dict[str, Any] = sys.modules
            modules["torch_npu"] = None

    @property
    def soc_version(self) -> int:
        return int(import_module("torch_npu.npu._backends").get_soc_version())

    @property
    def logical_id(self) -> int:
        """The driver's number for the chip, whichever devices this process is shown."""
        visible = _visible_devices()
        return visible[self.index] if visible else self.index

    @property
    def identity(self) -> str:
        uuid = str(getattr(self.api.get_device_properties(self.index), "uuid", None) or "")
        return f"npu-{uuid if uuid.strip('0-') else self.logical_id}"

    @cached_property
    def rated_clock(self) -> float | None:
        return npu_smi.rated_clock(self.logical_id)

    def properties(self) -> dict[str, Any]:
        chip = self.api.get_device_properties(self.index)
        version_of = import_module("torch_npu.npu.utils").get_cann_version
        return {
            "memory": chip.total_memory,
            "cube_cores": chip.cube_core_num,
            "vector_cores": chip.vector_core_num,
            "l2_cache": chip.L2_cache_size,
            "rated_clock_hz": self.rated_clock,
            "soc_version": self.soc_version,
            "runtime": version_of("CANN") or None,
            "driver": version_of("DRIVER") or None,
        }

    def match(self, presets: Iterable[Preset]) -> Preset | None:
        ours = [soc for soc in presets if soc.kind == self.kind]
        # All 950s share one number, so a number alone finds only a preset that names no particular part.
        by_number = (soc for soc in ours if not soc.device_names and soc.soc_version == self.soc_version)
        chip = super().match(ours) or next(by_number, None)
        if chip is None:
            return None
        cubes, expected = self.api.get_device_properties(self.index).cube_core_num, chip.cores.get("cube")
        if expected and expected.value != cubes:
            log.warning(
                "This device has %d of a %s's %d cube cores; MFU counts all cores.", cubes, chip.name, expected.value
            )
        return at_clock(chip, self.rated_clock, "npu-smi")

    def load_compiler(self) -> None:
        if self._why_no_compiler:
            raise NoCompilerError(self._why_no_compiler)

    @cached_property
    def _why_no_compiler(self) -> str | None:
        """Kept, since an import that failed has already patched part of torch."""
        if reason := npu_stack.why_no_inductor():
            return reason
        try:
            import_module("torch_npu._inductor.config")
        except ImportError as error:
            return f"torch_npu's Inductor back end does not load: {first_cause(error)}. See docs/install.md."
        return None

    def prepare_tracing(self, undo: UndoLog) -> None:
        import torch

        from runner.torch_private.compiler import traces_causal_attention

        if not traces_causal_attention(self.torch_device):
            UNAVAILABLE["compiling attention"] = "this torch_npu cannot trace it, as its later .post releases can"
            functional = torch.nn.functional
            eager = torch.compiler.disable(functional.scaled_dot_product_attention)
            undo.set_attribute(functional, "scaled_dot_product_attention", eager)

    def capture_graph(self, work: Callable[[], object]) -> Callable[[], object]:
        return self._capture_into(self._new_graph(), work)

    def capture_updatable_graph(self, work: Callable[[], object]) -> Callable[[list[dict[str, Any]]], None]:
        """The replay takes new host arguments for each call of an inference attention operator, in their order."""
        graph = self._new_graph()
        with self.api.graph(graph, auto_dispatch_capture=True):
            work()

        def replay(arguments: list[dict[str, Any]]) -> None:
            # An update runs on a stream of its own, and must not reach a replay that has not ended.
            self.api.current_stream(self.index).synchronize()
            graph.update(cpu_update_input=arguments)
            graph.replay()

        return replay

    def _new_graph(self) -> Any:
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            raise InputError("torch_npu captures no graph under TASK_QUEUE_ENABLE=2. Export TASK_QUEUE_ENABLE=1.")
        return self.api.NPUGraph()

    @contextmanager
    def profiler_range(self, message: str) -> Iterator[None]:
        domain = FLOPS_DOMAIN if FLOPS_RANGE.match(message) else "default"
        # Under a profiler with with_flops, torch_npu opens such ranges itself, and two would count the work twice.
        hooks = sys.modules.get("torch_npu.profiler._flops_hook")
        is_taken = domain == FLOPS_DOMAIN and hooks and hooks.FlopsHookManager.is_installed()
        opened = 0 if is_taken else self.api.mstx.range_start(message, domain=domain)
        try:
            yield
        finally:
            if opened:  # 0 while no profiler is on
                self.api.mstx.range_end(opened, domain=domain)

    @contextmanager
    def watch_fallbacks(self) -> Iterator[list[str]]:
        """torch_npu warns only once a process, but every fallback calls `_to_cpu`. Profiling slows the block."""
        import torch

        operators: list[str] = []
        with torch.autograd.profiler.profile() as profile:
            yield operators
        callers = (event.cpu_parent for event in profile.function_events or () if event.name == "aten::_to_cpu")
        operators.extend(sorted({caller.name for caller in callers if caller}))


def _visible_devices() -> list[int] | None:
    text = os.environ.get(VISIBLE_DEVICES)
    if text is None:
        return None
    if not re.fullmatch(r"\d+(,\d+)*,?|(-1)?", text, re.ASCII):
        raise InputError(f"{VISIBLE_DEVICES} must be numbers with only commas between, such as 0,1, not '{text}'.")
    numbers = [int(number) for number in text.split(",") if number.isdigit()]
    if numbers != sorted(set(numbers)):
        ascending = ",".join(map(str, sorted(set(numbers))))
        raise InputError(
            f"{VISIBLE_DEVICES}={text} hides every NPU, since the ids must be in ascending order. Export {ascending}."
        )
    return numbers
