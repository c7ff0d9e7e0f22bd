"""What to do about each cause in this very run. Nothing is advised that is already on, or that cannot be set."""

import re
import shlex
from typing import NamedTuple

from runner.analysis.facts import applied_settings
from runner.analysis.memory import has_no_room_to_grow
from runner.results.mappings import lookup
from runner.results.records import DECODER
from runner.results.result import CaseResult, Result

SIGNS_OF_COMPILING = (
    "triton_poi",
    "triton_per",
    "triton_red",
    "triton_tem",
    "triton_unk",
    "cpp_fused",
    "generated code",
)
HOPPER = re.compile(r"\bG?H(100|200|800|20)\b")
LEAST_GENERATED = 0.25
SDPA = "F.scaled_dot_product_attention(q, k, v, is_causal=True)"


class Remedy(NamedTuple):
    advice: str
    fix: list[str] | None = None


def _overriding(why: str, *overrides: str) -> Remedy:
    return Remedy(f"{why} Try {shlex.join(overrides)}.".lstrip(), list(overrides))


def _is_mostly_generated(case: CaseResult) -> bool:
    """An eager model may hold a little compiled code, as flex attention does."""
    kernels = [each for each in (case.profile.kernels if case.profile else ()) if each.kind == "other"]
    generated = sum(each.seconds for each in kernels if each.name.startswith(SIGNS_OF_COMPILING))
    return generated > LEAST_GENERATED * sum(each.seconds for each in kernels)


class Remedies:
    """Overrides where we run the step, and code where the user does."""

    def __init__(self, case: CaseResult, result: Result) -> None:
        self._case, self._result, self._device = case, result, result.device.kind
        self._is_hf = case.work.get("kind") == "hf"
        self._is_ours = case.work.get("kind") not in ("script", "trace")
        self._is_compiled = (
            bool(case.compile and case.compile.compiled) if self._is_ours else _is_mostly_generated(case)
        )
        self._may_grow = not has_no_room_to_grow(case, result)

    def _setting(self, key: str) -> object:
        return lookup(self._result.config, key)

    def _has_stage(self, name: str) -> bool:
        return any(stage.name == name for stage in self._result.stages)

    def _with_stage(self, name: str, before: tuple[str, ...]) -> str | None:
        """The override that adds a stage, if the run lacks it."""
        stages = [stage.name for stage in self._result.stages]
        if not self._is_ours or name in stages or not (later := [each for each in stages if each in before]):
            return None
        stages.insert(stages.index(later[0]), name)
        return f"pipeline=[{','.join(stages)}]"

    def _is_on(self, option: str) -> bool:
        return any(each.key.endswith(option) and each.new is True for each in applied_settings(self._result))

    def _inductor_mode(self) -> str | None:
        """None unless we compile this step for an NVIDIA GPU with Inductor."""
        is_inductor = self._case.compile and self._case.compile.compiled and self._case.compile.backend == "inductor"
        return str(self._setting("compile.mode") or "default") if is_inductor and self._device == "cuda" else None

    def _compiling(self, why: str) -> Remedy | None:
        if self._is_compiled or self._case.compile:
            return None
        if pipeline := self._with_stage("compile", ("benchmark",)):
            return _overriding(why, pipeline)
        return None if self._is_ours else Remedy(f"{why} Try `model = torch.compile(model)`.")

    def _flex(self, why: str) -> Remedy | None:
        may_switch = self._is_hf and self._device == "cuda" and "flex_attention" in self._case.other_attentions
        return _overriding(why, "workload.attention=flex_attention") if may_switch else None

    def _our_kernels(self, why: str) -> Remedy | None:
        is_off = self._has_stage("custom_ops") and not self._setting("custom_ops.providers")
        may_fuse = not (self._case.decoding or self._case.quantisation)
        return _overriding(why, "custom_ops=fused") if is_off and may_fuse else None

    def _our_attention(self, why: str) -> Remedy | None:
        """It is a rewrite of compiled blocks, for Hopper."""
        is_hopper = HOPPER.search(self._result.device.name or "")
        return (
            self._our_kernels(f"{why} Our attention kernel supports a mask and a bias.")
            if is_hopper and self._inductor_mode()
            else None
        )

    def unfused_attention(self) -> Remedy:
        if self._is_hf and "sdpa" in self._case.other_attentions:
            return _overriding("A fused kernel never writes the scores to memory.", "workload.attention=sdpa")
        count = self._case.flops
        if count and "aten::scaled_dot_product_attention" in count.by_operator:
            why = (
                "scaled_dot_product_attention found no fused kernel for its arguments, and fell back to plain math. "
                "The usual reasons are the dtype, dropout on a CPU, and a bias that needs a gradient or is strided."
            )
            return self._our_attention(why) or self._flex(why) or Remedy(why)
        if remedy := self._our_attention("A fused kernel never writes the scores to memory."):
            return remedy
        if self._is_hf:
            return Remedy("transformers has no fused attention for this model on this device.")
        return Remedy(f"A fused kernel never writes the scores to memory. Call `{SDPA}` in place of the matmuls.")

    def dense_mask(self) -> Remedy:
        why, compiled = "Its kernel cannot skip what the mask hides.", self._case.compile
        if self._is_hf and compiled and compiled.strategy not in ("regional", DECODER):
            return _overriding(f"{why} Tracing the whole model may add the mask.", "compile.strategy=regional")
        if remedy := self._our_attention(why):
            return remedy
        if self._is_hf:
            return self._flex(why) or Remedy(f"{why} This model has no back end that can on this device.")
        other = " For a window or packed sequences, use flex_attention with a block mask." * (self._device == "cuda")
        return Remedy(f"{why} Where it is only causal, call `{SDPA}` with no mask.{other}")

    def slow_attention(self) -> Remedy:
        return Remedy("Its kernel is already fused. Short sequences and narrow heads run below a matmul's rate.")

    def slow_matmul(self) -> Remedy:
        why, mode = "Larger or merged matmuls run faster.", self._inductor_mode()
        if mode and "autotune" not in mode and not self._is_on("max_autotune") and self._has_stage("inductor"):
            return _overriding(why, "inductor=max-autotune")
        return Remedy(why)

    def unaligned_matmul(self, example: str) -> Remedy:
        why = "The fast kernels need rows that start at aligned addresses."
        size = self._setting("workload.config.vocab_size")
        if self._is_hf and isinstance(size, int) and size % 64 and str(size) in example:
            return _overriding(why, f"workload.config.vocab_size={-(-size // 64) * 64}")
        return Remedy(f"{why} Round the size (often the vocabulary size) up: `size = -(-size // 64) * 64`.")

    def wide_dtype(self, gain: float) -> Remedy:
        why = f"This chip's bf16 peak is {gain:.0f} times its fp32 peak."
        if self._is_ours and self._result.dtype and self._result.dtype.math == "fp32":
            return _overriding(why, "dtype=amp_bf16")
        if self._is_hf:
            return Remedy(f"{why} The model's own code casts these to fp32.")
        return Remedy(f'{why} Run them under `with torch.autocast("{self._device}", torch.bfloat16):`.')

    def memory_bound_kernels(self, *, are_eager: bool = False) -> Remedy:
        if remedy := self._compiling("Compiling fuses them."):
            return remedy
        if self._case.compile and self._case.compile.strategy == DECODER:
            return Remedy("A decoder runs them, with no torch.compile. compile.decoder=false compiles the model.")
        ours = self._our_kernels("Our kernels fuse norms, activations and the loss with their neighbours.")
        if ours and self._is_hf and self._device != "cpu":
            return ours
        if not self._is_compiled:
            return Remedy("Compiling would fuse them, but this step was not compiled.")
        if are_eager:
            return Remedy("They run outside the compiled code. Compiling their module too would fuse them.")
        return Remedy("They are already compiled. To gain more, write your own kernel or use a narrower dtype.")

    def host_copies(self) -> Remedy:
        return Remedy(
            "Keep reused tensors on the device, and copy narrow dtypes. Copy the rest from pinned memory, with "
            "`non_blocking=True` on a second stream, so that compute overlaps the copy."
        )

    def graph_break(self) -> Remedy:
        return Remedy("Each one ends a fused region and returns to Python. TORCH_LOGS=graph_breaks gives the reasons.")

    def format_conversion(self) -> Remedy:
        code = (
            "`torch_npu.npu.config.allow_internal_format = True`, which keeps that layout"
            if self._device == "npu"
            else "`.to(memory_format=torch.channels_last)` on the model and its inputs"
        )
        return Remedy(f"Kernels copy tensors into the layout that the matrix units need, and back. Try {code}.")

    def cpu_fallback(self) -> Remedy:
        return Remedy("The AI Core lacks these for their dtype, often int64 or float64. Use int32 or float32 there.")

    def host_bound(self) -> Remedy:
        batch = "Raise the batch size, so that each launch does more work. " if self._may_grow else ""
        if remedy := self._compiling(f"{batch}Compiled code launches fewer kernels."):
            return remedy
        graphs = f"{batch}A CUDA graph launches many kernels at once."
        is_replayed = self._is_on("cudagraphs") or (self._case.seconds and self._case.seconds.mode == "graph")
        if self._inductor_mode() == "default" and not is_replayed and self._result.device.count == 1:
            return _overriding(graphs, "compile.mode=reduce-overhead")
        if not self._is_ours and self._device == "cuda":
            return Remedy(f'{graphs} If the step has none yet, try `torch.compile(model, mode="reduce-overhead")`.')
        return Remedy(f"{batch}The time is spent in Python, between the kernels.")

    def input_wait(self) -> Remedy:
        pinned = ", pin_memory=True" * (self._device != "cpu")
        return Remedy(
            f"Load batches ahead of their use, with more workers: `DataLoader(..., num_workers=8{pinned})`. "
            "Or prepare the data earlier."
        )

    def synchronisation(self) -> Remedy:
        return Remedy(
            "The device is idle after each wait. Keep values there, as in `total += loss.detach()`, read them "
            "every N steps, and copy with `non_blocking=True` from pinned memory."
        )

    def recompile(self) -> Remedy:
        return Remedy("Pad inputs to a few shapes, or use `dynamic=True`. TORCH_LOGS=recompiles names the guard.")

    def optimizer(self) -> Remedy:
        return Remedy("A fused optimizer reads and writes its state only once: `torch.optim.AdamW(..., fused=True)`.")

    def small_step(self) -> Remedy:
        more = "Raise the batch size" if self._may_grow else "Accumulate gradients over several passes"
        return Remedy(f"Its time does not depend on the number of tokens. {more}.")

    def recompute(self) -> Remedy:
        if self._is_hf and self._setting("workload.checkpointing"):
            return _overriding("Without it the activations must fit in memory.", "workload.checkpointing=false")
        return Remedy("If the activations fit in memory, checkpoint fewer blocks, or none.")

    def communication(self) -> Remedy:
        return Remedy(
            "No compute overlaps it. " + ("Give each rank a larger batch." if self._may_grow else "Use a faster link.")
        )

    def bandwidth_bound(self) -> Remedy:
        narrower = " dtype=w8 or w4 reads fewer." * bool(self._case.decoding and not self._case.quantisation)
        if self._may_grow:
            return Remedy(f"A larger batch, if it fits, does more work for each byte read.{narrower}")
        return Remedy("Narrower dtypes for the weights and the KV cache mean fewer bytes to read.")

    def does_not_fit(self, state_alone: bool) -> Remedy:
        if not state_alone:
            return Remedy("Its state, KV cache, inputs and outputs exceed the memory. Use a smaller batch or sequence.")
        how = "" if self._setting("distributed.strategy") == "fsdp2" else " with distributed.strategy=fsdp2"
        why = "Its weights, gradients and optimizer state alone exceed the memory."
        return Remedy(f"{why} Shard it{how} over more chips, or shrink it.")
