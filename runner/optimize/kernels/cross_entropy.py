"""Cross-entropy of rows of logits, with its gradient.

Softmax needs a row's sum before it can write the row, which takes two reads. Here one read does: a row is written as
exp(logit - the label's logit), and its 1 / sum is applied to the much smaller matrices on the other side of the
matmuls that follow. A row whose label lies far below its largest logit is done again, from the largest.
"""

import triton
import triton.language as tl

LARGEST_SUM = tl.constexpr(2.0**80)


@triton.jit
def _exponentiate(
    logits: tl.tensor, target: tl.tensor, shift: tl.tensor, CLASSES: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, CLASSES, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.exp(tl.load(logits + column, column < CLASSES, -float("inf")).to(tl.float32) - shift)
        sums += values
        if target is not None:
            tl.store(target + column, values, column < CLASSES)
    return tl.sum(sums)


@triton.jit
def _largest(logits: tl.tensor, CLASSES: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    largest = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, CLASSES, BLOCK):
        column = start + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.load(logits + column, column < CLASSES, -float("inf")).to(tl.float32))
    return tl.max(largest)


@triton.jit
def cross_entropy_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    grads: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    ignored: tl.tensor,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> None:
    """The gradient of row i is factors[i] * grads[i]. NORMALISE keeps it within ±1, for a format of short range.

    A label out of range gives a loss of NaN.
    """
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        source = logits + tl.cast(row, tl.int64) * CLASSES
        label = tl.load(labels + row)
        counts = label != ignored
        known = (label >= 0) & (label < CLASSES)
        label = tl.where(known, label, 0)
        chosen = tl.load(source + label).to(tl.float32)
        shift = chosen
        if grads is None or NORMALISE:
            total = _exponentiate(source, None, shift, CLASSES, BLOCK)
        else:
            total = _exponentiate(source, grads + tl.cast(row, tl.int64) * CLASSES, shift, CLASSES, BLOCK)
        if not total < LARGEST_SUM:
            shift = _largest(source, CLASSES, BLOCK)
            if grads is None or NORMALISE:
                total = _exponentiate(source, None, shift, CLASSES, BLOCK)
            else:
                total = _exponentiate(source, grads + tl.cast(row, tl.int64) * CLASSES, shift, CLASSES, BLOCK)
        loss = tl.log(total) + (shift - chosen)
        tl.store(losses + row, tl.where(counts, tl.where(known, loss, float("nan")), 0.0))
        if grads is not None:
            target = grads + tl.cast(row, tl.int64) * CLASSES
            if NORMALISE:
                shift += tl.log(total)
                _exponentiate(source, target, shift, CLASSES, BLOCK)
                total = 1.0
            # Another thread wrote the label's element.
            tl.debug_barrier()
            tl.store(target + label, tl.exp(chosen - shift) - total)
            tl.store(factors + row, tl.where(counts, 1.0 / total, 0.0))


@triton.jit
def label_grad_kernel(
    grads: tl.tensor,
    labels: tl.tensor,
    chosen: tl.tensor,
    shifts: tl.tensor,
    totals: tl.tensor,
    losses: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    ignored: tl.tensor,
    inverse_cap: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Finishes rows that already hold exp(logit - shift), given their totals and their labels' logits.

    `inverse_cap` is 0 where the logits have no soft cap.
    """
    for block in range(tl.program_id(0), tl.cdiv(rows, BLOCK), tl.num_programs(0)):
        row = block * BLOCK + tl.arange(0, BLOCK)
        inside = row < rows
        label, total = tl.load(labels + row, inside, 0), tl.load(totals + row, inside, 1.0)
        known = inside & (label >= 0) & (label < classes)
        logit = tl.load(chosen + row, known, float("nan"))
        exponent, tanh = logit - tl.load(shifts + row, inside, 0.0), logit * inverse_cap
        tl.store(grads + row.to(tl.int64) * classes + label, (tl.exp(exponent) - total) * (1 - tanh * tanh), known)
        tl.store(losses + row, tl.where(label != ignored, tl.log(total) - exponent, 0.0), inside)
        tl.store(factors + row, tl.where(label != ignored, 1.0 / total, 0.0), inside)
