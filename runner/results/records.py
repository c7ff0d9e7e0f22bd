"""What is known of one step, whoever measured it. Units are seconds, bytes and FLOPs; what is unknown is None.

Every field has a default, since any stage may be left out and an older release wrote fewer fields.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, NotRequired, TypedDict

from msgspec import Meta

from runner.layout import Layout

INFERENCE_STEPS = ("prefill", "decode", "generate")
DECODER = "decoder"
"""The strategy of such a step that runs without torch.compile, on a static cache."""

Shapes = list[list[int | None]]
# The limits are checked when a record is read, so that no arithmetic on a damaged one overflows.
Amount = Annotated[float, Meta(ge=0, le=1e30)]
Whole = Annotated[int, Meta(ge=0)]


def is_operator(work: Mapping[str, Any]) -> bool:
    """Whether a case's `work` is one operator of a suite, and no model."""
    return work.get("kind") == "operator"


@dataclass(slots=True)
class Size:
    parameters: Whole | None = None
    parameter_bytes: Whole | None = None
    state_bytes: Whole | None = None
    """Weights, gradients and optimizer state, before any sharding."""
    input_bytes: Whole | None = None
    cache_bytes: Whole | None = None
    """The KV cache at the end of a prefill, decode or generate step."""
    output_bytes: Whole | None = None
    """What the step returns, such as logits."""
    embedding_parameters: Whole | None = None
    """Of a language model's table of input tokens."""


class Uncounted(TypedDict):
    op: str
    calls: NotRequired[Whole]
    shapes: NotRequired[list[Shapes]]
    """The shapes of the tensor arguments, for the first few calls that differ."""


@dataclass(slots=True)
class OperatorCount:
    calls: Whole = 0
    flops: Whole = 0
    hardware: Whole = 0
    bytes: Whole = 0
    unavoidable_bytes: Whole = 0


@dataclass(slots=True)
class Pass:
    """One forward pass of a request."""

    by_dtype: dict[str, Whole] = field(default_factory=dict)
    """Its model FLOPs."""
    unavoidable_bytes: Whole | None = None
    times: Whole = 1


@dataclass(slots=True)
class Count:
    model: Whole = 0
    """The matrix work that the step needs. While `uncounted` is not empty, it is a lower bound."""
    hardware: Whole | None = None
    """All that ran: `model`, recomputation, and work that the model does not need."""
    unused: int | None = None
    """The part of `hardware` that reaches no result. A compiler leaves it out."""
    full_square: Whole | None = None
    """`model` as papers give it, with no attention pair hidden."""
    uncounted: list[Uncounted] = field(default_factory=list)
    by_dtype: dict[str, Whole] = field(default_factory=dict)
    hardware_by_dtype: dict[str, Whole] | None = None
    by_phase: dict[str, Whole] | None = None
    """Sums to `hardware`."""
    by_module: dict[str, Whole] = field(default_factory=dict, repr=False)
    """Each module's own work, forward and backward, without its children's. Sums to `model`."""
    by_operator: dict[str, OperatorCount] = field(default_factory=dict, repr=False)
    bytes: Whole = 0
    """Read and written, with no fusion."""
    unavoidable_bytes: Whole | None = None
    """Weights and inputs read once, and results written once."""
    notes: list[str] = field(default_factory=list)
    is_upper_bound: bool = False
    """Whether work that may not be needed was counted, as under a mask that a trace does not show."""
    has_dense_mask: bool = False
    """Whether a fused attention was given a whole mask tensor, which keeps it from skipping hidden pairs."""
    saw_raw_memory: bool = False
    """Whether the step read values that no operator wrote, as from a C extension or NumPy. Work may be missing."""
    counted_on: str | None = None
    hardware_uncounted: list[Uncounted] = field(default_factory=list)
    """What only the form that is timed leaves uncounted."""
    by_call: list[Whole] | None = None
    """The model FLOPs of each call, where they keep changing."""
    trace: str | None = None
    passes: dict[str, Pass] = field(default_factory=dict)
    """Of a generate step: its `prefill`, and its mean `decode`."""


@dataclass(slots=True)
class Check:
    """The verdict on one form's results against another's."""

    passed: bool | None = None
    """None where nothing was checked."""
    conclusive: bool = True
    """False where the reference's own results are too poor to judge by."""
    reason: str | None = None
    against: str | None = None
    tensors: Whole | None = None
    not_compared: list[str] = field(default_factory=list)
    noisy: list[str] = field(default_factory=list)
    worst: str | None = None
    error: float | None = None
    eager_error: float | None = None
    tolerance: float | None = None
    jittered_runs: Whole = 0
    differs_from_timed: list[str] = field(default_factory=list)
    dtype: str | None = None
    """The format at which a custom op was checked."""
    opcheck: list[str] = field(default_factory=list)
    """The operators that passed torch's `opcheck`."""
    remembered: bool = False
    """Whether an earlier run made this check."""
    work: dict[str, Any] | None = None
    seconds: Amount | None = None
    peak_memory: Whole | None = None


@dataclass(slots=True)
class Swapped:
    target: str = ""
    op: str = ""
    by: str = ""
    ran: bool | None = None
    """None until the form that is timed takes a step."""


@dataclass(slots=True)
class NotSwapped:
    target: str = ""
    by: str = ""
    reason: str = ""


@dataclass(slots=True)
class Float8Layers:
    converted: Whole = 0
    left: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Quantisation:
    format: str = ""
    """What the weights are counted, sized and predicted in."""
    timed_as: str = ""
    """The nearest format that we can run: w8, w4 or w8a8."""
    bits: Amount | None = None
    """For each quantised weight, with the scales."""
    converted: Whole = 0
    left: list[str] = field(default_factory=list)
    """The layers that stay as they are."""


@dataclass(slots=True)
class Decoding:
    """The code that a prefill, decode or generate step ran."""

    path: str = "plain"
    """triton, torch_npu or torch: our loop. static_cache: transformers' own. plain: its growing cache."""
    reason: str | None = None
    """Why it was not a faster one."""
    has_graph: bool = False
    """Whether a token is one device graph."""


@dataclass(slots=True)
class TokenTimes:
    """Of the timed requests of a generate step. Each list is evenly thinned past 2,000 for a process."""

    first: list[Amount] = field(default_factory=list)
    """From the start of a request to its first token."""
    between: list[Amount] = field(default_factory=list)
    """The shortest first."""


@dataclass(slots=True)
class Region:
    module: str = ""
    type: str = ""
    copies: Whole = 1


@dataclass(slots=True)
class GraphBreak:
    reason: str | None = None
    where: str | None = None
    count: Whole = 1


@dataclass(slots=True)
class Compilation:
    strategy: str | None = None
    why: str | None = None
    backend: str | None = None
    compiled: bool | None = None
    """True only where the timed code was proved to be compiled code."""
    reason: str | None = None
    regions: list[Region] = field(default_factory=list)
    regions_not_called: list[str] = field(default_factory=list)
    eager_embeddings: list[str] = field(default_factory=list)
    eager_loops: list[str] = field(default_factory=list)
    eager_callers: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    first_step_seconds: Amount | None = None
    seconds_by_phase: dict[str, Amount] = field(default_factory=dict)
    tracing_seconds: float | None = None
    peak_memory: Whole | None = None
    graphs: Whole | None = None
    kernels: Whole | None = None
    recompiles: Whole | None = None
    breaks: list[GraphBreak] = field(default_factory=list)
    cache: str | None = None
    cache_hits: Whole | None = None
    cache_misses: Whole | None = None
    cache_miss_reasons: dict[str, Whole] = field(default_factory=dict)
    cache_damage: str | None = None
    check: Check | None = None


@dataclass(slots=True)
class Warmup:
    calls: Whole = 0
    stopped: str | None = None


@dataclass(slots=True)
class Repeat:
    median: Amount | None = None
    samples: list[Amount] = field(default_factory=list)
    meeting: str | None = None
    """A name that it shares with the processes of other runs with which it sampled in turn."""
    turns: list[Whole] = field(default_factory=list)
    """How many samples each of its turns took."""


@dataclass(slots=True)
class Timing:
    median: Amount | None = None
    """With repeats, the median of their medians."""
    samples: list[Amount] = field(default_factory=list)
    """Of each timed call, in order."""
    interval: list[float] | None = None
    """The median's 95% confidence interval."""
    mode: str | None = None
    equivalent: str | None = None
    """What stood for the mode, where it could not be used as it is."""
    stopped: str | None = None
    warmup: Warmup | None = None
    spent: float | None = None
    gauge: dict[str, Annotated[float, Meta(ge=1e-30, le=1e30)]] | None = None
    """On a CPU, the seconds of fixed work done after sampling, by name."""
    repeats: list[Repeat] = field(default_factory=list)
    """One for each process."""
    meeting: str | None = None
    turns: list[Whole] = field(default_factory=list)
    """Both as in a repeat, until the repeats are merged."""
    by_rank: list[float] | None = None
    mean: Amount | None = None
    """Of a job's steps, whose work may differ. Rates are then the mean work over this, and not over the median."""
    count: Whole | None = None
    """How many steps `mean` is of. `samples` and `steps` hold no more than 2,000 of them."""


@dataclass(slots=True)
class Step:
    """One step of a user's job, from a script or a trace."""

    seconds: Amount
    flops: Whole | None = None
    tokens: Whole | None = None
    estimated: bool = False
    """Whether its FLOPs were inferred from other steps."""
    number: Whole | None = None
    """Its place among all the steps of a script, from 1."""


@dataclass(slots=True)
class JobTime:
    """A script from its start to its end."""

    seconds: Amount = 0
    parts: dict[str, Amount] = field(default_factory=dict)
    """They sum to `seconds`: start_up, warmup, steps, measuring, evaluation, checkpoint and other."""
    steps: Whole = 0
    """All of them, timed or not."""
    flops: Whole | None = None
    """The model FLOPs of all its steps."""
    ends_at: str | None = None
    """What ends a step: optimizer, backward, call or function."""
    input_wait: Amount | None = None
    """Seconds of the mean timed step in which the device waited for a batch."""
    padding: Amount | None = None
    """The share of the timed steps' tokens that a mask marks as padding."""
    estimate_error: Amount | None = None
    """The most by which an estimate may miss, as a share of its step's FLOPs."""
    rank: Whole = 0
    ranks: Whole = 1
    recompiles: Whole = 0
    """The steps after the second in which Dynamo compiled. They count as warmup."""
    recompile_seconds: Amount = 0
    """Of those steps."""


@dataclass(slots=True)
class Ceiling:
    flops: Amount | None = None
    """FLOP/s of a large matmul measured on this device."""
    dtype: str | None = None
    size: Whole | None = None


@dataclass(slots=True)
class Telemetry:
    clock_hz: Amount | None = None
    least_clock_hz: Amount | None = None
    most_clock_hz: Amount | None = None
    """The highest that was seen, also before the load."""
    power_watts: Amount | None = None
    throttling: list[str] | None = None
    other_processes: Whole | None = None


@dataclass(slots=True)
class OperatorTime:
    name: str
    seconds: Amount
    calls: Whole | None = None
    flops: Whole | None = None
    bytes: Whole | None = None


@dataclass(slots=True)
class KernelTime:
    name: str
    seconds: Amount
    calls: Whole | None = None
    kind: str | None = None


@dataclass(slots=True)
class Collective:
    """One kind of collective, on one rank in one step."""

    name: str
    calls: Amount = 0
    seconds: Amount | None = None
    exposed_seconds: Amount | None = None
    """What no compute hides. Those of all kinds sum to the split's `communication`, or by dimension to no more."""
    bytes: Amount | None = None
    """The size of the whole buffers: for a gather or a scatter, of all ranks' parts together."""
    bytes_per_second: Amount | None = None
    """Those bytes over the time of their calls."""
    bus_bytes_per_second: Amount | None = None
    """The rate on one rank's link, as nccl-tests gives it. It needs the size of the group."""
    dimension: str | None = None
    """Of the layout: replicas, shards, context, tensor or expert."""


@dataclass(slots=True)
class ModuleTime:
    """A module's own kernels, without its children's, summed over the copies of a repeated block."""

    seconds: Amount = 0
    flops: Whole | None = None
    by_phase: dict[str, Amount] = field(default_factory=dict)
    """Seconds in forward, backward, recompute and optimizer."""
    source: str | None = None
    """The file and line of its `forward`."""


@dataclass(slots=True)
class ShapeTime:
    """All calls of one operator at one shape."""

    operator: str
    shapes: str = ""
    seconds: Amount = 0
    calls: Amount = 0
    kind: str | None = None
    dtype: str | None = None
    flops: Whole | None = None
    bytes: Whole | None = None
    where: str | None = None
    """The module that has most of its time."""
    limit: str | None = None
    """compute or memory. The analysis fills it, and `lost_seconds`."""
    lost_seconds: Amount | None = None
    """Beyond what its own roofline needs."""
    line: str | None = None
    """The file and line that launch most of it."""


@dataclass(slots=True)
class Suspect:
    """The part of a profiled step that shows one cause of lost time."""

    seconds: Amount = 0
    calls: Amount = 0
    flops: Whole = 0
    where: str | None = None
    """The module that has most of its time."""
    example: str | None = None
    """The operator or kernel that has most of its time."""
    line: str | None = None
    """The file and line that launch most of it in that module."""
    bytes: Whole = 0
    """Of the kernels that tell theirs."""


@dataclass(slots=True)
class Profile:
    seconds: Amount | None = None
    split: dict[str, Amount] = field(default_factory=dict)
    """Of one profiled step: matmul, attention, other, communication, idle and, if there is any, format_conversion."""
    operators: list[OperatorTime] = field(default_factory=list)
    kernels: list[KernelTime] = field(default_factory=list)
    trace: str | None = None
    """A file in the benchmark stage's folder."""
    clock_hz: Amount | None = None
    """The highest that the profiler saw on the chip."""
    collectives: list[Collective] = field(default_factory=list)
    modules: dict[str, ModuleTime] = field(default_factory=dict)
    """The longest first. Names in brackets, such as (optimizer), are no modules."""
    phases: dict[str, Amount] = field(default_factory=dict)
    """Seconds of kernels in forward, backward, recompute and optimizer."""
    shapes: list[ShapeTime] = field(default_factory=list)
    """The longest first."""
    idle: dict[str, Amount] = field(default_factory=dict)
    """What the host did while the device was idle. It sums to the split's `idle`."""
    suspects: dict[str, Suspect] = field(default_factory=dict)
    """By cause."""
    lines: dict[str, Amount] = field(default_factory=dict)
    """Seconds of kernels by the file and line that launched them, or their forward pass. The longest first."""


@dataclass(slots=True)
class MemoryPicture:
    """What one chip held at the moment of a step's peak, in bytes."""

    parts: dict[str, Whole] = field(default_factory=dict)
    """weights, gradients, optimizer, cache, inputs, activations, temporary and other. They sum to the peak."""
    activations: dict[str, Whole] = field(default_factory=dict)
    """By the module that made them, named as in a profile. The largest first."""
    phase: str | None = None
    """The one in which the peak fell."""
    inferred: list[str] = field(default_factory=list)
    """The parts that a trace does not show, whose size is worked out from that of the gradients."""


@dataclass(slots=True)
class Prediction:
    """A step as a model of a chip would run it. None of it was measured."""

    soc: str = ""
    chips: Whole = 1
    seconds: Amount | None = None
    low: Amount | None = None
    high: Amount | None = None
    """With `low`, the range that holds the true time nine times in ten."""
    first_token_seconds: Amount | None = None
    """Of a generate step."""
    mfu: Amount | None = None
    peak_memory: Whole | None = None
    """The tensors of the chip that holds most, as a measured `peak_memory` counts them."""
    fits: bool | None = None
    """Whether `needed_memory` is within `chip_memory`."""
    needed_memory: Whole | None = None
    """The peak, with the allocator's slack and what the runtime takes."""
    chip_memory: Whole | None = None
    largest_batch: Whole | None = None
    """The largest `workload.batch` that fits. It is 0 where none does."""
    memory: MemoryPicture | None = None
    tokens: Whole | None = None
    flops: Whole | None = None
    """The tokens and the model FLOPs of one step, on all chips together."""
    split: dict[str, Amount] = field(default_factory=dict)
    """As in a profile, and pipeline_bubble."""
    losses: dict[str, Amount] | None = None
    layout: Layout | None = None
    compiled: bool = False
    fused: bool = False
    basis: str | None = None
    """Which measurements the model of the chip rests on."""
    borrowed_from: str | None = None
    """The chip that those are of, if not this one."""
    is_of_this_run: bool = False
    """Whether it has the layout and the code with which the run was timed."""
    error: float | None = None
    memory_error: float | None = None
    """Predicted over measured, less 1, where this chip ran the step."""
    notes: list[str] = field(default_factory=list)

    @property
    def tokens_per_second(self) -> float | None:
        return self.tokens / self.seconds if self.tokens and self.seconds else None

    @property
    def label(self) -> str:
        return f"{self.chips:,} x " * (self.chips > 1) + self.soc


@dataclass(slots=True)
class Rank:
    rank: Whole
    seconds: Amount | None = None
    """Its median step."""
    flops: Whole | None = None
    """Its model FLOPs in one step."""
    split: dict[str, Amount] = field(default_factory=dict)
    """As in a profile."""


@dataclass(slots=True, kw_only=True)
class StepRecord:
    """Each field is filled by one stage, and only read by those after it."""

    tokens: Whole | None = None
    size: Size | None = None
    layout: Layout | None = None
    inputs: list[Any] | None = None
    """An operator's arguments, with each tensor as its shape."""
    candidate: str | None = None
    """The user's function that is timed in an operator's place."""
    fp8: Float8Layers | None = None
    quantisation: Quantisation | None = None
    decoding: Decoding | None = None
    swaps: list[Swapped] = field(default_factory=list)
    not_swapped: list[NotSwapped] = field(default_factory=list)
    flops: Count | None = None
    compile: Compilation | None = None
    metrics: list[str] | None = None
    check: Check | None = None
    """Of an operator's candidate."""
    ceiling: Ceiling | None = None
    seconds: Timing | None = None
    token_times: TokenTimes | None = None
    steps: list[Step] = field(default_factory=list)
    """A job's timed steps in order, evenly thinned past 2,000. `flops` and `tokens` are then of the mean step."""
    job: JobTime | None = None
    baseline_seconds: Timing | None = None
    telemetry: Telemetry | None = None
    cpu_fallbacks: list[str] = field(default_factory=list)
    """Operators that left the accelerator."""
    peak_memory: Whole | None = None
    """With repeats, the median of the processes."""
    memory: MemoryPicture | None = None
    energy: Amount | None = None
    """Joules for one step."""
    profile: Profile | None = None
    other_attentions: list[str] = field(default_factory=list)
    """The values of `workload.attention` that the model supports, beside the one that it ran."""
    ranks: list[Rank] = field(default_factory=list)
    """Where several shared the step."""
    prediction: Prediction | None = None
    notes: list[str] = field(default_factory=list)
    """What a reader of the figures should know. The analysis adds its own."""
