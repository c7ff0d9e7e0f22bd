"""Traces a workload's step with no memory, as one rank of a layout would run it on a chip."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import set_checkpoint_early_stop

from runner.devices.cpu import Cpu
from runner.devices.precision import uses_tf32
from runner.dtypes import DType
from runner.errors import InputError
from runner.flops.counter import counting, on_meta
from runner.flops.values import storage_id
from runner.garbage import collections_paused
from runner.layout import Layout, Share
from runner.optimize.fused import FUSE_FROM
from runner.parallel.meshes import Axes
from runner.parallel.sequence import split_sequence
from runner.parallel.sharding import own_embedding, split_layers
from runner.parallel.structure import structure_of
from runner.predict import fused
from runner.predict.fusion import Compiler, compile_calls
from runner.predict.inference import as_own_decoder, has_own_decoder, keep_cache_in_place
from runner.predict.job import Job
from runner.predict.recorder import Recorder
from runner.predict.segments import allocated, segments_of
from runner.predict.target import Target
from runner.predict.thinning import CannotThin, Skipped, Watched, thin
from runner.predict.traced import Traced, Unit, Weight
from runner.reach import tensors_reached
from runner.results.presets import Preset
from runner.tensors import bytes_of, plain_parts, tensors_in
from runner.undo import UndoLog
from runner.workloads.blocks import blocks_of, unwrapped
from runner.workloads.instance import Instance
from runner.workloads.recipe import Recipe

Transform = Callable[[Instance, UndoLog], None]
GUESSED_VALUE = "The step reads a number that only a real run would know. The prediction takes 1 for it."

log = logging.getLogger(__name__)


class Tracer:
    """Holds one build, split as the job's layout says, and traces it at any batch size."""

    def __init__(
        self, recipe: Recipe, preset: Preset, job: Job, transforms: Sequence[Transform] = (), device: str = "meta"
    ) -> None:
        self._recipe, self._preset, self._job, self._transforms, self._device = recipe, preset, job, transforms, device
        self._has_rewrites = job.compiled and job.fused and fused.is_hopper(preset)
        self._undo, self._may_thin = UndoLog(), True
        self._instance: Instance | None = None
        self._recorder: Recorder | None = None
        self._skipped: list[Skipped] = []

    def close(self) -> None:
        self._instance = self._recorder = None
        self._undo.unwind()

    def trace(self, batch: int | None) -> Traced:
        try:
            return self._trace(batch)
        except InputError:
            raise
        except Exception:
            if not (self._may_thin and self._skipped):
                raise
            log.debug("The model does not run with blocks left out, so all of them are traced", exc_info=True)
        self.close()
        self._may_thin = False
        return self._trace(batch)

    @collections_paused()
    def _trace(self, batch: int | None) -> Traced:
        if self._instance is None:
            self._instance = self._build()
        own = self._recipe.describe().get("batch")
        with UndoLog() as undo:
            instance = self._instance.twin()
            if batch and batch != own:
                instance.kwargs = {name: _resized(value, own, batch) for name, value in instance.kwargs.items()}
            recorder = self._record(instance, undo)
        if self._job.compiled and instance.kind == "decode":
            keep_cache_in_place(recorder.calls, recorder.buffers)
        if self._job.compiled:
            compiler = Compiler(self._preset.kind == "cuda", not self._job.eager_embeddings, self._has_rewrites)
            compile_calls(recorder.calls, recorder.buffers, compiler)
        if self._has_own_decoder:
            as_own_decoder(recorder.calls)
        return replace(
            self._outline,
            places=segments_of(recorder.calls, recorder.buffers),
            held=self._held(instance, recorder),
            batch=batch or own,
            boundary_bytes=max((each.input_bytes for each in self._watched), default=0),
            largest_bytes=max(
                [0, *(each.bytes for each in recorder.buffers), *(each.workspace for each in recorder.calls)]
            ),
            notes=[*recorder.notes, *[GUESSED_VALUE] * bool(self._meta.guesses)],
        )

    def _build(self) -> Instance:
        undo, layout = self._undo, self._job.layout
        self._meta = undo.enter(counting()).meta
        undo.set_attribute(self._meta, "guesses", 0)
        if self._device == "meta":
            undo.enter(on_meta())
            Target(self._preset.kind, undo, takes_any_mask=self._has_rewrites)
        if self._job.served and layout.is_split:
            from runner.predict.serving import build_served

            instance, layout = build_served(self._recipe, layout, undo), Layout()
        else:
            instance = self._recipe.build(self._device, undo)
        instance.on_outputs, instance.share = lambda _: None, Share(0, layout.sequence_parts)
        model = instance.module if isinstance(instance.module, nn.Module) else nn.Module()
        decodes = instance.kind == "decode" and self._job.compiled and self._preset.kind == "cuda"
        self._has_own_decoder = decodes and has_own_decoder(model)
        self._modules = [*own_embedding(model), *(blocks := blocks_of(model))]
        self._watched = [Watched(number) for number in range(len(self._modules))]
        may_thin = self._may_thin and not instance.runs_own_backward
        self._skipped = thin(model, self._modules, self._watched, undo) if may_thin else []
        if self._job.fused:
            fused.import_kernels(undo)
            fused.use_kernels_of(self._preset, self._launch, undo)
        for transform in self._transforms:
            transform(instance, undo)
        found = structure_of(instance, layout)
        split_layers(model, found, Axes(layout))
        if found.layers:
            split_sequence(instance, found.layers[0], instance.share)
        self._outline = self._outline_of(instance, model, set(blocks), found.experts)
        instance.accumulation = 1
        return instance

    def _outline_of(self, instance: Instance, model: nn.Module, blocks: set[nn.Module], experts: list[Any]) -> Traced:
        layout, twins = self._job.layout, {each.unit: each.twin.unit for each in self._skipped}
        of_experts = {weight for each in experts for weight in each.parameters()} if layout.is_split else set()
        self._weights: set[int] = set()

        def unit_of(module: nn.Module) -> Unit:
            weights = []
            for weight in module.parameters():
                if (storages := set(map(storage_id, plain_parts(weight)))) - self._weights:
                    self._weights |= storages
                    spread = "expert" if weight in of_experts else "tensor" if module in blocks else ""
                    is_trained = weight.requires_grad and instance.needs_gradients
                    weights.append(Weight(weight.numel(), bytes_of([weight]), is_trained, spread))
            return Unit(tuple(weights), module in blocks)

        own = {number: unit_of(module) for number, module in enumerate(self._modules) if number not in twins}
        return Traced(
            [],
            [own[twins.get(number, number)] for number in range(len(self._modules))],
            unit_of(model),
            {},
            instance.kind,
            accumulation=instance.accumulation,
            adds_optimizer=instance.adds_optimizer,
            master_weights=instance.master_weights,
            scales_loss=instance.in_fp16,
            clips=bool(instance.clip_norm),
        )

    def _launch(self, *arguments: Any) -> None:
        if self._recorder:
            self._recorder.launch(*arguments)

    def _record(self, instance: Instance, undo: UndoLog) -> Recorder:
        if self._device == "meta" and instance.autocast:
            undo.set_attribute(instance, "call", torch.autocast("cpu", instance.autocast)(instance.call))
        if self._job.compiled and not any(unwrapped(each) is not each for each in self._modules):
            undo.enter(set_checkpoint_early_stop(False))  # A compiled block saves its tensors only as it ends.
        optimizers = getattr(instance, "optimizers", [])
        for group in (group for each in optimizers for group in each.param_groups if self._device == "meta"):
            if "foreach" in group:  # It is the default on an accelerator, and meta has no fused form.
                group.update(foreach=True, fused=False)
        # The first call may fill a cache, or an optimizer's state.
        for _ in range(1 if instance.calls_are_alike else 2):
            recorder = Recorder(self._device, self._preset, self._job.layout, tf32=uses_tf32(self._device))
            recorder.skips_hidden_pairs = self._has_rewrites
            recorder.reads_quantised = self._preset.kind == "npu" or (self._job.compiled and instance.kind == "decode")
            instance.rewind()
            if not instance.runs_own_backward:
                instance.drop_gradients()
            with self._recording(recorder, optimizers):
                result = instance.evaluate(recorder.note_outputs)
            recorder.close([leaf.grad for leaf in instance.leaves if leaf.grad is not None])
            del result
        if not all(each.was_called for each in self._skipped):
            raise CannotThin
        return recorder

    @contextmanager
    def _recording(self, recorder: Recorder, optimizers: list[torch.optim.Optimizer]) -> Iterator[None]:
        with UndoLog() as undo:
            undo.set_attribute(self, "_recorder", recorder)
            for each in self._skipped:
                each.recorder = recorder
            for module, watched in zip(self._modules, self._watched, strict=True):
                watched.watch(module, recorder, undo)
            for optimizer in optimizers:
                undo.enter(optimizer.register_step_pre_hook(lambda *_: setattr(recorder, "is_updating", True)))
                undo.enter(optimizer.register_step_post_hook(lambda *_: setattr(recorder, "is_updating", False)))
            if self._job.fused:
                fused.follow_operators(recorder)
            with recorder:
                yield

    def _held(self, instance: Instance, recorder: Recorder) -> dict[str, int]:
        instance.rewind()
        given = tensors_in((instance.args, instance.kwargs))
        modules = [instance.module, *(vars(each)["block"] for each in self._skipped)]
        parts = {
            "optimizer": tensors_in([list(each.state.values()) for each in getattr(instance, "optimizers", [])]),
            "inputs": given,
            "cache": tensors_reached(instance.kwargs) if instance.kind == "decode" else [],
            "other": [
                *instance.held_inputs,
                *(each for module in modules if isinstance(module, nn.Module) for each in module.buffers()),
            ],
        }
        seen, held = set(self._weights), dict.fromkeys(parts, 0)
        for name, tensors in parts.items():
            for part in (part for tensor in tensors for part in plain_parts(tensor)):
                if part.device.type == self._device.partition(":")[0] and storage_id(part) not in seen:
                    seen.add(storage_id(part))
                    held[name] += allocated(bytes_of([part]))
        lasting = (each for key, each in recorder.older.items() if key not in seen and each.freed > len(recorder.calls))
        held["other"] += sum(allocated(each.bytes) for each in lasting)
        return held


def _resized(value: Any, batch: int | None, wanted: int) -> Any:
    if not (isinstance(value, Tensor) and value.dim() and batch and len(value) % batch == 0):
        return value
    return value[: len(value) // batch].repeat(wanted, *[1] * (value.dim() - 1))


def fusing(dtype: DType, layout: Layout, fuse_from: int = FUSE_FROM) -> Transform:
    """Installs the fused layers on a machine that could not run them, and so cannot check them."""
    return partial(_fuse, dtype, layout.tensor > 1, fuse_from)


def _fuse(dtype: DType, splits_matrices: bool, fuse_from: int, instance: Instance, undo: UndoLog) -> None:
    from runner.optimize.fused.layers import LlamaInstaller
    from runner.optimize.llama import why_logits_stay
    from runner.optimize.ops.registry import Registry
    from runner.optimize.ops.witness import Witness

    tokens = instance.kwargs.get("input_ids")
    installer = LlamaInstaller(Registry(Cpu(), dtype, undo, factor=None), Witness(), fuse_from, splits_matrices)
    installer.install(instance.module, undo, why_logits_stay(instance), None if tokens is None else tokens.numel())
