"""Which recorded events are calls with matrix work. Each counts once, in its pass and in the format that ran."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

from runner.flops.work import Work
from runner.profiles.events import HostEvent, Kernel, Label, Phase
from runner.profiles.kinds import FLOPS_RANGE, kind_of
from runner.profiles.timeline import Facts
from runner.traces.ascend import KernelShapes, format_in
from runner.traces.operators import ATTENTION, MATMUL_BACKWARD, counted_name, has_formula, may_hold_matrix_work, work_of
from runner.traces.passes import HIDDEN_RECOMPUTATION, OPERANDS, Passes, remember
from runner.traces.plain_attention import PLAIN_ATTENTION, PlainAttention
from runner.traces.templates import TEMPLATE, template_work

TF32_KERNEL = re.compile("tf32|s1688|tensorop|nvjet")
ATTENTION_NODE = re.compile("Attention|Bmm|Matmul")
MATRIX_KINDS = ("matmul", "attention")
HIDDEN_PASSES = "Kernels alone do not show recomputation, so it counts as the model's work. Give the whole profile."
SIGN_OF_A_CPU_MATMUL = "aten::resolve_conj"


@dataclass(slots=True)
class Call:
    name: str
    work: Work
    phase: Phase
    start: float
    end: float
    dtype: str | None = None
    launched: bool = False
    """Whether a kernel is known to have come from it."""
    of_each_kernel: Work | None = None
    """Where only its kernels tell how many gradients it works out."""
    backward: list["Call"] | None = None
    """Its backward pass, till a node of that takes it."""


@lru_cache(maxsize=1 << 14)
def _is_candidate(name: str) -> bool:
    return has_formula(name) or bool(TEMPLATE.match(name) or FLOPS_RANGE.fullmatch(name))


class Calls:
    """Give it a walk's events and kernels in order, and close it."""

    def __init__(self, facts: Facts, counted: Callable[[Call], None]) -> None:
        self.facts, self._counted = facts, counted
        self.lost_launches = False
        """Whether a matrix kernel had no launch, so that a call with no kernel may still have run one."""
        self.has_bare_gradients = False
        """Whether a backward pass shows only as kernels, which leaves any recomputation unmarked."""
        self.plain_attention, self.passes = PlainAttention(), Passes()
        self._open: dict[int, Call] = {}
        self._nodes: dict[int, Call] = {}
        """By thread, the backward node whose work came with its forward call."""
        self._backward: dict[int, list[Call]] = {}
        """By sequence number."""
        self._kernel_shapes = KernelShapes()
        # On a CPU it calls one matmul for each group, and those show the sizes.
        self._by_its_parts = "aten::_grouped_mm" if facts.kind == "cpu" else None

    @property
    def assumptions(self) -> list[str]:
        """Beyond those of single calls. Each makes the count an upper bound."""
        made = {
            PLAIN_ATTENTION: self.plain_attention.is_found,
            HIDDEN_RECOMPUTATION: self.passes.is_in_doubt,
            HIDDEN_PASSES: self.has_bare_gradients,
        }
        return [assumption for assumption, is_made in made.items() if is_made]

    def close(self) -> None:
        for call in (*self._open.values(), *self._nodes.values()):
            self._counted(call)

    def event(self, event: HostEvent) -> None:
        name = event.label.name
        if event.sequence in self._backward:
            self._meet_again(event)
        if _is_candidate(name):
            # An event that starts as a call ends is the next one.
            if (call := self._around(event.thread, event.start, event.phase)) and event.start < call.end:
                self._go_into(call, event)
            else:
                self._begin(event)
        elif name == SIGN_OF_A_CPU_MATMUL and self.facts.kind == "cpu" and (call := self._open.get(event.thread)):
            call.launched |= event.start <= call.end
        elif self.plain_attention.is_watching:
            self.plain_attention.see(name)

    def kernel(self, kernel: Kernel, is_matrix: bool) -> str | None:
        """It gives the name to list, where the kernel may hold matrix work that nothing counts."""
        launcher, label = kernel.launcher, kernel.label
        call = self._around(launcher.thread, kernel.launched, launcher.phase) if launcher else None
        own = self._kernel_shapes.work_of(label) if label and label.task else None
        if call:
            call.launched |= self.facts.kind != "cpu"
            if call.of_each_kernel and is_matrix:
                call.work += call.of_each_kernel
            if label and is_matrix:
                is_tf32 = call.dtype == "fp32" and self.facts.kind == "cuda" and TF32_KERNEL.search(kernel.name)
                call.dtype = "tf32" if is_tf32 else format_in(label) or call.dtype
        elif own and label and label.task:
            self._count_kernel(kernel, label, label.task.type, own)
        elif kernel.name == self._by_its_parts:
            pass
        elif is_matrix:
            self.lost_launches |= launcher is None
            return kernel.operator or kernel.name
        elif kernel.operator and kernel.kind is None and may_hold_matrix_work(kernel.operator):
            return kernel.operator if kind_of(kernel) != "communication" else None
        return None

    def _count_kernel(self, kernel: Kernel, label: Label, kind: str, work: Work) -> None:
        name = kernel.operator or kind
        if label.kind == "attention" and "attention" not in name:
            name = "npu::npu_fusion_attention" + "_grad" * kind.endswith("Grad")
        phase = (
            kernel.launcher.phase if kernel.launcher else "backward" if re.search("Grad|Backprop", kind) else "forward"
        )
        if kind.startswith("BatchMatMul") and label.dims and label.task:
            self.plain_attention.see_product(label.dims[0], label.task.outputs[0], shows_every_operator=False)
        else:
            self.plain_attention.see_other_work()
        self.has_bare_gradients |= not kernel.launcher and phase == "backward"
        self._counted(Call(name, work, phase, kernel.launched, kernel.launched, format_in(label), launched=True))

    def _around(self, thread: int, time: float, phase: Phase) -> Call | None:
        if (call := self._open.get(thread)) and call.start <= time <= call.end:
            return call
        # A node that unpacks a checkpointed tensor runs a whole block's forward pass, which is not its own work.
        node = self._nodes.get(thread)
        return node if node and time <= node.end and phase == "backward" else None

    def _meet_again(self, event: HostEvent) -> None:
        """A number belongs to the last operator that carries it, and then to that operator's node."""
        if event.phase != "backward":
            if not self._around(event.thread, event.start, event.phase):
                del self._backward[event.sequence]
        elif ATTENTION_NODE.search(event.label.name):
            if earlier := self._nodes.get(event.thread):
                self._counted(earlier)
            waiting = self._backward.pop(event.sequence)
            node = waiting.pop() if waiting else Call("", Work(0), "backward", 0, 0)
            self._nodes[event.thread] = replace(node, start=event.start, end=event.end, launched=True)

    def _begin(self, event: HostEvent) -> None:
        label = event.label
        name, work = self._work(event)
        if work is None:
            return
        if earlier := self._open.get(event.thread):
            self._counted(earlier)
        call = self._open[event.thread] = Call(
            name, work, self.passes.phase_of(event), event.start, event.end, work.dtype
        )
        # Checkpointing breaks a recomputation off as its last operator begins, and the profiler records that one.
        may_not_run = call.phase == "recompute" and label.name in OPERANDS and not event.is_compiled
        call.launched = self.facts.kind == "cpu" and not may_not_run
        if name == MATMUL_BACKWARD and not label.values:
            call.work, call.of_each_kernel = Work(0), work
        if work.backward and "attention" in name:
            after = replace(work.backward, note=work.note)
            call.backward = [Call(f"{name}_backward", after, "backward", 0, 0, work.dtype)]
            self._go_into(call, event)
        if label.name in ("aten::bmm", "aten::baddbmm", "aten::matmul") and call.phase == "forward" and label.dims:
            left, right = label.dims[label.name == "aten::baddbmm" :][:2]
            shows_all = not event.is_compiled and label.name != "aten::baddbmm"
            self.plain_attention.see_product(left, [*left[:-1], *right[-1:]], shows_all)
        else:
            self.plain_attention.see_other_work()

    def _work(self, event: HostEvent) -> tuple[str, Work | None]:
        label, on_npu = event.label, self.facts.kind == "npu"
        name = label.name
        if told := FLOPS_RANGE.fullmatch(name):
            if not (on_npu and label.category == "range"):
                return name, None
            flops = int(told[1])
            # A fused kernel's backward pass has four products to the forward's two, and works out the scores again.
            return told[2], Work(flops, backward=Work(2 * flops, flops // 2) if "attention" in told[2] else None)
        if TEMPLATE.match(name):
            return name, template_work(label)
        if name == ATTENTION or "attention" in name:
            # torch_npu records no value of an argument, so its kernel's shapes tell more.
            return counted_name(name), None if self.facts.has_kernel_shapes else work_of(label)
        if name == self._by_its_parts:
            return name, None
        # The counter does not look inside torch's own operators. Another's has no formula here, so its parts count.
        outer = event.operator.label.name if event.operator else None
        is_part = outer and (outer == self._by_its_parts or not outer.startswith("aten::"))
        return name, work_of(label) if on_npu or event.is_operator or is_part else None

    def _go_into(self, call: Call, event: HostEvent) -> None:
        """Autocast calls an operator again with what it has cast."""
        label = event.label
        if (counted_name(label.name) == call.name or self.facts.kind == "npu") and (inner := work_of(label)):
            call.dtype = inner.dtype
            for after in call.backward or ():
                after.dtype = inner.dtype
        if call.backward is not None and event.sequence >= 0:
            remember(self._backward, event.sequence, call.backward)
