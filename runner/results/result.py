"""result.json as types: a run, its stages and its cases, with the answers that analysis adds."""

import shlex
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from msgspec import Meta

from runner.dtypes import DType
from runner.results.mappings import lookup
from runner.results.presets import Preset
from runner.results.provenance import GitState
from runner.results.records import Amount, StepRecord, Whole, is_operator
from runner.results.store import FORMAT, as_json, decode

Status = Literal["crashed", "timeout", "failed", "interrupted", "running", "skipped", "ok"]
"""The worst first."""
Role = Literal["measured", "stand_in", "bound_only"]
MOST_CASES_OF_A_MODEL = 3


@dataclass(slots=True)
class Finding:
    cause: str
    """A stable word."""
    message: str
    advice: str = ""
    weight: float = 1.0
    """The report shows the highest. It is about the share of the step at stake; above 1, the figures are in doubt."""
    seconds: Amount | None = None
    """Of one step, that are at stake."""
    where: str | None = None
    """A source line, module, operator, kernel, stage or case."""
    fix: list[str] | None = None
    """Overrides to try."""
    line: str | None = None
    """The file and line that launch most of the kernels at stake."""


@dataclass(slots=True)
class OperatorShare:
    name: str
    share: Amount
    seconds: Amount | None = None


@dataclass(slots=True)
class Bound:
    """A roofline bound for a preset. It is never a measurement."""

    soc: str
    min_seconds: Amount
    max_mfu: Amount
    limit: str | None = None
    """compute or memory."""
    compute_seconds: Amount | None = None
    memory_seconds: Amount | None = None
    peak_flops: Amount | None = None
    operators: list[OperatorShare] = field(default_factory=list)
    """Those that set the bound."""
    state_bytes: Amount | None = None
    """One chip's weights, gradients and optimizer state."""
    least_bytes: Amount | None = None
    """What one chip holds at the least: its state, KV cache, inputs and outputs."""
    memory_bytes: Amount | None = None
    """One chip's memory."""
    fits: bool | None = None
    """False where least_bytes exceeds the memory, else null. Version 0.1.0 also wrote true, which reads as null."""


@dataclass(slots=True)
class Straggler:
    rank: Whole
    seconds: Amount
    """By how much its time outside communication exceeds the median of the other ranks', in one step."""


@dataclass(slots=True)
class Latency:
    """Percentiles of the time that a user waits for a token, and how well the chip is used meanwhile."""

    median: Amount
    p90: Amount
    p99: Amount
    mfu: Amount | None = None
    bandwidth_use: Amount | None = None


@dataclass(slots=True)
class FrameworkMfu:
    """What a training framework would print for the same step in the same time."""

    mfu: Amount
    flops: Whole
    """A step, as it counts them."""
    peak_flops: Amount


@dataclass(kw_only=True)
class CaseIdentity:
    name: str
    status: Literal["ok", "failed", "skipped"]
    reason: str | None = None
    """Why it failed or was skipped."""
    role: Role
    """A stand_in is a small model timed in place of the real one. A bound_only case is counted and never timed."""
    work: dict[str, Any] = field(default_factory=dict)
    """What the work is, apart from how it is run. compare pairs cases by it."""


@dataclass(kw_only=True)
class CaseResult(StepRecord, CaseIdentity):
    """What the stages recorded of one case, and the answers that follow from it."""

    mfu: Annotated[float, Meta(ge=0, le=1)] | None = None
    """Null unless the measured chip has a sourced peak."""
    hfu: Amount | None = None
    wall_mfu: Amount | None = None
    """Of a script: the model FLOPs of all its steps over its whole wall time."""
    mfu_full_square: Amount | None = None
    mfu_by_framework: dict[str, FrameworkMfu] = field(default_factory=dict)
    """For each one whose peak for this chip is not ours."""
    mfu_is_lower_bound: bool | None = None
    mfu_is_upper_bound: bool | None = None
    peak_flops: Amount | None = None
    """For this case's mix of dtypes."""
    of_ceiling: Amount | None = None
    """Against a large matmul measured on this device."""
    bound: Bound | None = None
    flops_per_second: Amount | None = None
    bytes_per_second: Amount | None = None
    bandwidth_use: Amount | None = None
    tokens_per_second: Amount | None = None
    time_to_first_token: Latency | None = None
    """Of a prefill or generate step."""
    time_between_tokens: Latency | None = None
    """Of a decode or generate step."""
    speedup: Amount | None = None
    straggler: Straggler | None = None
    losses: dict[str, Amount] | None = None
    """Seconds. They and the useful work sum to the step. That work is `mfu` of the step, or else `of_ceiling`."""
    findings: list[Finding] = field(default_factory=list)
    """The most seconds first, then those with none. A suite's are in the run's `findings`."""
    extra: dict[str, Any] = field(default_factory=dict)
    """A user's facts, and a newer version's. In JSON they stand beside the other fields."""

    @property
    def step_seconds(self) -> float | None:
        return self.seconds.median if self.seconds else None

    @property
    def rated_seconds(self) -> float | None:
        """The time that rates and losses are of: the mean of a job's steps, else the median."""
        return (self.seconds.mean or self.seconds.median) if self.seconds else None

    @property
    def baseline_step_seconds(self) -> float | None:
        return self.baseline_seconds.median if self.baseline_seconds else None

    @property
    def model_flops(self) -> int | None:
        return self.flops.model if self.flops else None

    @property
    def uncounted(self) -> list[str]:
        return [entry["op"] for entry in self.flops.uncounted] if self.flops else []

    @property
    def is_one_rank(self) -> bool:
        """Whether it is one rank's share of a job, run alone."""
        return bool(self.layout and self.layout.one_rank)

    @property
    def does_not_fit(self) -> bool:
        return self.bound is not None and self.bound.fits is False


@dataclass(slots=True)
class Error:
    message: str
    stage: str | None = None
    bad_input: bool = False


@dataclass(slots=True)
class StageResult:
    name: str
    status: str
    seconds: Amount | None = None
    folder: str = ""
    facts: Any = field(default_factory=dict)
    """Whatever the stage returned."""


@dataclass(slots=True)
class Teardown:
    clean: bool | None = None
    leaks: list[str] = field(default_factory=list)
    imports: list[dict[str, Any]] = field(default_factory=list)
    """What imports changed for good."""


@dataclass(slots=True)
class DeviceInfo:
    kind: str | None = None
    name: str | None = None
    count: Annotated[int, Meta(ge=1)] = 1
    """Chips that shared each step."""
    threads: Whole | None = None
    """Of a CPU."""
    extra: dict[str, Any] = field(default_factory=dict)
    """What the vendor tells of it. In JSON it stands beside the other fields."""

    @property
    def label(self) -> str:
        return ("" if self.count == 1 else f"{self.count} x ") + (self.name or "an unknown device")

    def properties(self) -> dict[str, Any]:
        known = {"kind": self.kind, "name": self.name, "count": self.count}
        return known | ({"threads": self.threads} if self.threads else {}) | self.extra


@dataclass(slots=True)
class PresetChoice:
    name: str | None = None
    present: bool = False


@dataclass(slots=True)
class Presets:
    asked: Preset | None = None
    detected: Preset | None = None


@dataclass(slots=True)
class Peak:
    """Of the chip that was measured."""

    soc: str
    flops: Amount
    """Dense FLOP/s of one chip."""
    source: str
    by_dtype: dict[str, Amount] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class Result:
    """Units are seconds, bytes and FLOPs. What is unknown is null. Fields may be added, so ignore unknown ones."""

    format: int = FORMAT
    status: Status
    error: Error | None = None
    seconds: Amount | None = None
    """Wall time of the whole run."""
    started: str | None = None
    """ISO 8601."""
    overrides: list[str] = field(default_factory=list)
    """As typed."""
    config: dict[str, Any] = field(default_factory=dict)
    """Resolved."""
    masked: list[str] | None = None
    """The keys of config whose secret is not stored. Version 0.1.0 masked nothing, and has no such field."""
    versions: dict[str, str | None] = field(default_factory=dict)
    git: GitState | None = None
    """Of the user's code."""
    committed: str | None = None
    """The date of that commit, in ISO 8601."""
    device: DeviceInfo = field(default_factory=DeviceInfo)
    dtype: DType | None = None
    soc: PresetChoice = field(default_factory=PresetChoice)
    """The preset asked for."""
    presets: Presets = field(default_factory=Presets)
    peak: Peak | None = None
    environment: dict[str, str | None] = field(default_factory=dict)
    """From an allow-list."""
    sources: dict[str, str | None] = field(default_factory=dict)
    """The SHA-256 of each of the user's files that was read."""
    unavailable: dict[str, str] = field(default_factory=dict)
    """The features that were left out because torch lacks a private name, and the cause of each."""
    stages: list[StageResult] = field(default_factory=list)
    teardown: Teardown = field(default_factory=Teardown)
    findings: list[Finding] | None = None
    """Those about the run, or a suite, as a whole. Null while it runs."""
    cases: list[CaseResult]

    @property
    def is_suite(self) -> bool:
        return len(self.cases) > MOST_CASES_OF_A_MODEL or any(is_operator(case.work) for case in self.cases)

    @property
    def has_stand_in(self) -> bool:
        return any(case.role == "stand_in" for case in self.cases)

    @property
    def overridden(self) -> dict[str, str]:
        """What was typed, by key, without Hydra's own settings."""
        overrides = (override.partition("=") for override in self.overrides)
        return {key.lstrip("+"): value for key, _, value in overrides if not key.startswith("hydra.")}

    @property
    def command(self) -> str:
        """A script with its arguments, which are not among the overrides. Empty for any other workload."""
        command = lookup(self.config, "workload.command")
        return shlex.join(map(str, command)) if isinstance(command, list) else ""


CASE_FIELDS = frozenset(each.name for each in fields(CaseResult)) - {"extra"}
DEVICE_FIELDS = frozenset(each.name for each in fields(DeviceInfo)) - {"extra"}


def result_to_json(result: Result) -> dict[str, Any]:
    data: dict[str, Any] = as_json(result)
    for case in data["cases"]:
        case |= case.pop("extra")
    return data | {"device": as_json(result.device.properties())}


def result_from_json(data: dict[str, Any]) -> Result:
    """Raises `msgspec.ValidationError`, which names the field."""
    nested = {**data, "device": _nested(data.get("device"), DEVICE_FIELDS)}
    if isinstance(cases := data.get("cases"), list):
        nested["cases"] = [_nested(case, CASE_FIELDS) for case in cases]
    return decode(nested, Result)


def case_from_json(data: dict[str, Any]) -> CaseResult:
    return decode(_nested(data, CASE_FIELDS), CaseResult)


def device_from_json(data: dict[str, Any]) -> DeviceInfo:
    return decode(_nested(data, DEVICE_FIELDS), DeviceInfo)


def _nested(entry: object, known: frozenset[str]) -> object:
    if not isinstance(entry, dict):
        return entry
    return {**entry, "extra": {name: value for name, value in entry.items() if name not in known}}
