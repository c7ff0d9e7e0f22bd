"""One count from those of a model's reference form and of the form that is timed."""

from dataclasses import replace

from runner.results.records import Count


def without_hardware(reference: Count, why: str) -> Count:
    notes = [*reference.notes, f"Hardware FLOPs are unknown: {why}"]
    return replace(reference, hardware=None, unused=None, hardware_by_dtype=None, by_phase=None, notes=notes)


def combined(reference: Count, timed: Count) -> Count:
    """The work is the reference's. What is done beyond it, and in which formats, is the timed form's."""
    known = {entry["op"] for entry in reference.uncounted}
    hidden = [entry for entry in timed.uncounted if entry["op"] not in known]
    unseen = ", ".join(entry["op"] for entry in hidden) or "code that works on raw memory" * timed.saw_raw_memory
    why = f"the form that is timed calls {unseen}, with no FLOP formula."
    if unseen and (timed.hardware or 0) < reference.model:
        return replace(without_hardware(reference, why), hardware_uncounted=hidden)
    if not unseen and timed.model < reference.model:
        return timed  # A stage has frozen weights or dropped layers. Work that is no longer done earns no credit.
    # A quantised form may read fewer bytes, and a bound must hold for both.
    forms = (reference, timed) if timed.by_dtype.keys() - reference.by_dtype.keys() else (reference,)
    return replace(
        reference,
        hardware=timed.hardware,
        unused=timed.unused,
        hardware_uncounted=hidden,
        hardware_by_dtype=timed.hardware_by_dtype,
        by_phase=timed.by_phase,
        by_dtype=_scaled(timed.by_dtype, reference.model) if timed.model else reference.by_dtype,
        unavoidable_bytes=min(form.unavoidable_bytes or 0 for form in forms),
        notes=[*reference.notes, *([f"Hardware FLOPs are a lower bound: {why}"] if hidden else [])],
    )


def _scaled(shares: dict[str, int], total: int) -> dict[str, int]:
    whole = sum(shares.values())
    scaled = {name: share * total // whole for name, share in shares.items()}
    scaled[max(scaled, key=scaled.__getitem__)] += total - sum(scaled.values())
    return scaled
