"""The findings that only a script's own loop can give: its padding, its recompiles, and its time outside steps."""

from collections.abc import Iterator

from runner import units
from runner.analysis.facts import input_share, time_shares
from runner.analysis.remedies import Remedies
from runner.results.result import CaseResult, Finding

LEAST_OF_THE_WALL_TIME = 0.1
PAUSES = {
    "evaluation": ("Evaluation takes", "Evaluate less often, or on fewer batches."),
    "checkpoint": ("Saving checkpoints takes", "Save less often, or in the background with dcp.async_save."),
}


def job_findings(case: CaseResult, remedies: Remedies, least_share: float) -> Iterator[Finding]:
    if not (job := case.job) or not (step := case.rated_seconds):
        return
    if job.padding and job.padding >= least_share:
        profile = case.profile
        # Neither the host's time nor the optimizer's grows with the tokens.
        fixed = time_shares(case).get("idle", 0) + profile.phases.get("optimizer", 0) / step if profile else 0
        share = job.padding * max(0, 1 - max(fixed, input_share(case)))
        advice = "Group sequences of similar length, pad each batch to its longest, or pack them."
        yield Finding("padding", f"{job.padding:.0%} of the tokens are padding", advice, share, share * step)
    if (lost := job.recompile_seconds - job.recompiles * step) > LEAST_OF_THE_WALL_TIME * job.seconds:
        message = (
            f"{units.plural(job.recompiles, 'step')} compiled again, for {lost / job.seconds:.0%} of the wall time"
        )
        yield Finding("recompile", message, remedies.recompile().advice, lost / job.seconds, lost / job.steps)
    for part, (what, advice) in PAUSES.items():
        if (seconds := job.parts.get(part, 0)) > LEAST_OF_THE_WALL_TIME * job.seconds:
            message = f"{what} {units.seconds(seconds)}, {seconds / job.seconds:.0%} of the wall time"
            yield Finding(part, message, advice, seconds / job.seconds)
