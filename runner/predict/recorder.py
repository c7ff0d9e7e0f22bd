"""The dispatch mode that notes each call's kernels, and when each buffer is taken and freed."""

import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from runner.flops.calls import evaluate
from runner.flops.catalog import formula_of
from runner.flops.location import is_recomputing
from runner.flops.operators import Operator, describe, plain_tensors
from runner.flops.tally import format_of
from runner.flops.traffic import GATHERS, SCATTERS, size
from runner.flops.values import storage_id
from runner.flops.work import Work
from runner.layout import Layout
from runner.optimize.ops.declaration import NAMESPACE
from runner.predict.calls import SUMS_GRADIENTS, Buffer, Call, Phase, Visit
from runner.predict.inference import with_stored_weights
from runner.predict.kernels import ITEM_BYTES, Attention, Collective, CollectiveKind, Kernel, Matmul, MemoryBound
from runner.predict.operators import kernels_of
from runner.predict.target import with_device_strides
from runner.predict.workspaces import workspace_of
from runner.results.presets import Preset
from runner.tensors import bytes_of, tensors_in
from runner.torch_private import autograd, dispatch
from runner.torch_private.kernels import is_view

COLLECTIVES: dict[str, CollectiveKind] = {
    "_c10d_functional::all_gather_into_tensor": "all_gather",
    "_c10d_functional::reduce_scatter_tensor": "reduce_scatter",
    "_c10d_functional::all_reduce": "all_reduce",
    "_c10d_functional::all_to_all_single": "all_to_all",
}
ATTENTION_TILE = 128
NOT_FUSED = ("sort", "optimizer")


class Recorder(dispatch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, device: str, preset: Preset, layout: Layout, *, tf32: bool) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.buffers: list[Buffer] = []
        """Those that the step took."""
        self.older: dict[int, Buffer] = {}
        """By storage, those that were there before."""
        self.notes: dict[str, None] = {}
        self.inner_kernels: dict[str, Any] = {}
        """By name, the Python code of the custom operators whose launches can be followed."""
        self.is_updating = False
        self.skips_hidden_pairs = False
        """Whether attention under a mask is our kernel, which does."""
        self.reads_quantised = False
        """Whether matmuls read a quantised weight as it is stored."""
        self._kind, self._layout, self._tf32 = torch.device(device).type, layout, tf32
        self._preset = preset
        self._live: dict[int, tuple[Buffer, object]] = {}
        self._visit: Visit | None = None
        self._first_nodes, self._visits = [0], list[Visit | None]([None])
        self._skipped: list[tuple[int, Visit]] = []
        self._is_inside = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(each is not Tensor and each is not dispatch.FakeTensor for each in types):
            return NotImplemented  # A subclass unwraps first, and we see the work that is really done.
        if isinstance(op, dispatch.HigherOrderOperator):
            result = op(*args, **kwargs)
            self._note_unknown(op, op.name(), args, kwargs, plain_tensors((result,)))
            return result
        operator = describe(op)
        if operator.name in self.inner_kernels:
            self._add("custom_op")
            with self._inside():
                return self.inner_kernels[operator.name](*args, **kwargs)
        if operator.is_composite and not operator.formula:
            with dispatch.mode_on_this_thread(self):
                return dispatch.call_composite(op, args, kwargs)
        result = with_device_strides(operator.name, args, op(*args, **kwargs))
        self._note(operator, args, kwargs, result)
        return result

    @contextmanager
    def _inside(self) -> Iterator[None]:
        before, self._is_inside = self._is_inside, True
        try:
            with dispatch.mode_on_this_thread(self):
                yield
        finally:
            self._is_inside = before

    def _note(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name = operator.name.partition("::")[2]
        if operator.is_view or operator.name.endswith("::wait_tensor"):
            for alias in plain_tensors((result,)) if not operator.is_view else ():
                self._share(alias, args[0])
            self._add(name)
            return
        inputs, outputs = self._on_device((*args, *kwargs.values())), self._on_device((result,))
        if kind := COLLECTIVES.get(operator.name):
            call = self._add(name, inputs, outputs)
            call.kernels = [self._collective(kind, args[-1], size((outputs if kind == "all_gather" else inputs)[0]))]
            return
        written = self._on_device(operator.written(args, kwargs)) or outputs
        if not written:
            self._add(name, inputs).waits = bool(inputs)
            return
        kernels = kernels_of(operator.op, args, kwargs, result, tf32=self._tf32)
        is_memory_bound = all(isinstance(each, MemoryBound) for each in kernels)
        if kernels and is_memory_bound and not operator.is_matrix_free:
            self._note_unknown(operator.op, name, args, kwargs, written)
            return
        if name == "add" and self._phase() == "backward" and inputs and not is_view(inputs[0]):
            name = SUMS_GRADIENTS
        call = self._add(name, inputs if operator.reads_values else [], written, outputs)
        call.kernels = [*with_stored_weights(kernels, inputs, reads_in_place=self.reads_quantised)]
        call.is_fusible = (
            operator.op.namespace == "aten"
            and not call.is_opaque
            and all(isinstance(each, MemoryBound) and each.kind not in NOT_FUSED for each in kernels)
        )
        call.is_random = torch.Tag.nondeterministic_seeded in operator.op.tags
        call.waits = operator.needs_values and operator.name not in GATHERS
        call.workspace = sum(workspace_of(name, each, (inputs or written)[0].numel(), self._preset) for each in kernels)
        if self.skips_hidden_pairs and operator.formula and kernels and isinstance(kernels[0], Attention):
            call.kernels = [_without_hidden_pairs(kernels[0], evaluate(name, operator.formula, args, kwargs))]
        if inputs and operator.name in GATHERS | SCATTERS:
            # It touches only the elements that the others select.
            touched = sum(map(size, written if operator.name in GATHERS else inputs[1:]))
            for access in (call.reads, call.writes):
                if (whole := self._buffer(inputs[0])) in access:
                    access[whole] = min(access[whole], touched)

    def _note_unknown(self, op: Any, name: str, args: Any, kwargs: dict[str, Any], outputs: list[Tensor]) -> None:
        """An operator that only a FLOP formula describes."""
        inputs, formula = self._on_device((*args, *kwargs.values())), formula_of(op)
        work = evaluate(name, formula, args, kwargs) if formula else None
        call = self._add(name, inputs, outputs)
        if not work and not name.startswith(NAMESPACE):
            self.notes[f"{name} has no FLOP formula, so only its memory traffic is predicted."] = None
        moved = sum(call.reads.values()) + sum(call.writes.values())
        flops = work.flops + work.recomputed if work else 0
        dtype = (work and work.dtype) or format_of(inputs)
        call.kernels = [_like(name, flops, inputs, dtype) if flops else MemoryBound("fused", moved, call.elements)]

    def launch(self, name: str, tensors: Sequence[Tensor], kernels: Sequence[Kernel] = ()) -> None:
        """Of a kernel that the dispatcher does not see. By default it passes once over each tensor."""
        call = self._add(name, list(tensors))
        call.kernels = [*(kernels or [MemoryBound("fused", sum(map(size, tensors)), call.elements)])]

    def _collective(self, kind: CollectiveKind, group: str, moved: int) -> Collective:
        """The layout's groups are named after its dimensions."""
        layout = self._layout
        return Collective(kind, moved, getattr(layout, group), layout.tensor if group == "context" else 1)

    def _add(
        self, name: str, inputs: Sequence[Tensor] = (), written: Sequence[Tensor] = (), made: Sequence[Tensor] = ()
    ) -> Call:
        phase = self._phase()
        call = Call(name, phase, self._visit_in(phase), is_opaque=self._is_inside)
        for tensor in inputs:
            buffer = self._buffer(tensor)
            call.reads[buffer] = max(call.reads.get(buffer, 0), size(tensor))
        for tensor in (*written, *made):
            call.writes[self._buffer(tensor, born=len(self.calls))] = size(tensor)
        call.elements = max((each.numel() for each in (*inputs, *written)), default=0)
        self.calls.append(call)
        return call

    def _on_device(self, values: Any) -> list[Tensor]:
        return [each for each in plain_tensors(values) if each.device.type == self._kind]

    def _buffer(self, tensor: Tensor, born: int = -1) -> Buffer:
        identity = storage_id(tensor)
        if known := self._live.get(identity):
            return known[0]
        if born < 0:
            buffer = self.older[identity] = Buffer(bytes_of([tensor]))
        else:
            self.buffers.append(buffer := Buffer(tensor.untyped_storage().nbytes(), born))
        self._follow(tensor, buffer)
        return buffer

    def _share(self, alias: Tensor, tensor: Tensor) -> None:
        """On meta, the result of a wait has a storage of its own."""
        if storage_id(alias) != storage_id(tensor):
            self._follow(alias, self._buffer(tensor))

    def _follow(self, tensor: Tensor, buffer: Buffer) -> None:
        identity = storage_id(tensor)

        def free(_: object) -> None:
            if self._live.pop(identity, None):
                buffer.freed = len(self.calls)

        self._live[identity] = buffer, weakref.ref(tensor.untyped_storage(), free)

    def note_outputs(self, outputs: object) -> None:
        for tensor in self._on_device([each for each in tensors_in(outputs) if type(each) is Tensor]):
            self._buffer(tensor).is_output = True

    def close(self, gradients: Sequence[Tensor]) -> None:
        """Call it while the step's results are still held."""
        for gradient in self._on_device(gradients):
            self._buffer(gradient).is_gradient = True
        for buffer, _ in self._live.values():
            buffer.freed = len(self.calls) + 1
        self._live.clear()

    def _phase(self) -> Phase:
        if autograd.current_task() == -1:
            return "optimizer" if self.is_updating else "forward"
        return "recompute" if is_recomputing() else "backward"

    def enter(self, unit: int) -> Visit | None:
        """None inside another unit, and in a recomputation."""
        if self._visit or autograd.current_task() != -1:
            return None
        self._switch(Visit(unit))
        return self._visit

    def leave(self) -> None:
        self._switch(None)

    def skip(self, unit: int, twin: Visit) -> None:
        visit = Visit(unit, twin)
        self._skipped.append((len(self._visits), visit))
        self.calls.append(Call("", "forward", visit))

    def _switch(self, visit: Visit | None) -> None:
        self._visit = visit
        self._first_nodes.append(autograd.next_node_number())
        self._visits.append(visit)

    def _visit_in(self, phase: Phase) -> Visit | None:
        """Autograd numbers its nodes as it makes them, and runs the latest first."""
        if phase in ("forward", "optimizer"):
            return self._visit
        node = autograd.current_node()
        if node is None or (number := autograd.number_of(node)) >= autograd.next_node_number():
            return self.calls[-1].visit if self.calls else None  # A weight's node has no number of its own.
        position = bisect_right(self._first_nodes, number) - 1
        while self._skipped and self._skipped[-1][0] > position:
            self.calls.append(Call("", "backward", self._skipped.pop()[1]))
        return self._visits[position]


def _without_hidden_pairs(attention: Attention, work: Work | None) -> Attention:
    if not (attention.masked and work and work.square):
        return attention
    # It works through every tile that has a visible pair.
    keys = round(attention.keys * work.flops / work.square) + ATTENTION_TILE
    return replace(attention, masked=False, window=min(keys, attention.keys))


def _like(name: str, flops: int, inputs: list[Tensor], dtype: str) -> Kernel:
    """A kernel of a known kind with the same work."""
    first, dtype = inputs[0], dtype if dtype in ITEM_BYTES else "bf16"
    if "attention" in name and first.dim() == 4:
        batch, heads, queries, width = first.shape
        is_backward = "backward" in name
        keys = max(1, round(flops / ((10 if is_backward else 4) * first.numel())))
        kernel = "flex" if "flex" in name else "default"
        return Attention(batch, heads, heads, queries, keys, width, dtype, backward=is_backward, kernel=kernel)
    depth = first.shape[-1] if first.dim() else 1
    return Matmul(max(1, first.numel() // depth), max(1, round(flops / 2 / first.numel())), depth, dtype)
