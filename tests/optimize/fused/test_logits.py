"""Lazy logits against plain ones, through random chains of what a model or a loop does before its loss."""

import random

import pytest
import torch
from torch.nn.functional import cross_entropy, linear

from runner.optimize.fused.logits import lazy_logits

CLASSES, WIDTH = 11, 4


def loss_by_formula(formula, labels, ignored, reduction):
    logits = formula.inner * linear(formula.inputs(), formula.weight, formula.bias)
    logits = formula.outer * logits.tanh() if formula.outer else logits
    return cross_entropy(logits, labels, ignore_index=ignored, reduction=reduction)


def mask_of(shape):
    mask = torch.rand(shape) < 0.6
    mask.view(-1)[0] = True
    return mask


def spoiling(operand, use):
    """A loop may fill the same buffer for its next batch."""
    result = use(operand)
    operand.data.fill_(1 if operand.dtype == torch.bool else 0)
    return result


ON_ROWS = [
    lambda x: x[mask_of(x.shape[:-1])],
    lambda x: x[mask_of(x.shape[:1])],
    lambda x: x[..., mask_of(x.shape[-2:-1]), :],
    lambda x: x[torch.randint(-len(x), len(x), (2, 3))],
    lambda x: x[tuple(torch.randint(size, (4,)) for size in x.shape[:-1])],
    lambda x: x[None][:, -1:],
    lambda x: x[None, None].squeeze(0)[0],
    lambda x: x.transpose(0, -2),
    lambda x: x.transpose(0, -1)[..., None].squeeze(-1).transpose(0, -1),
    lambda x: x.reshape(-1, CLASSES),
    lambda x: x.contiguous().view(1, -1, CLASSES),
]
CHANGES = [
    *(lambda x, _, change=change: change(x) for change in ON_ROWS),
    lambda x, bias: x + bias,
    lambda x, bias: torch.add(bias[None], x),
    lambda x, bias: torch.add(x, bias, alpha=2),
    lambda x, bias: x + torch.randn(*x.shape[:-1], 1) * bias,
    lambda x, _: x * 0.7,
    lambda x, _: x.tanh(),
]


def leaves():
    torch.manual_seed(0)
    shapes = [(3, 5, WIDTH), (CLASSES, WIDTH), (CLASSES,), (CLASSES,)]
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def step(head, changes, reads_too):
    *given, later_bias = weights = leaves()
    logits = head(*given)
    for change in changes:
        logits = change(logits, later_bias)
    rows = logits.reshape(-1, CLASSES)
    loss = cross_entropy(rows, torch.randint(CLASSES, rows.shape[:1]))
    (loss + logits.square().mean() if reads_too else loss).backward()
    return loss, [each.grad for each in weights], torch.tensor(logits.tolist())


def lazy_head(fused):
    def loss(*args):
        fused.append(True)
        return loss_by_formula(*args)

    return lambda *given: lazy_logits(*given, loss, lambda: None)


def test_any_chain_gives_the_plain_loss_gradients_and_logits():
    draw, fused = random.Random(0), []
    for _ in range(300):
        changes, reads_too = draw.choices(CHANGES, k=draw.randrange(1, 6)), draw.random() < 0.3
        torch.testing.assert_close(step(lazy_head(fused), changes, reads_too), step(linear, changes, reads_too))
    assert 100 < len(fused) < 300


@pytest.mark.parametrize(
    "change",
    [
        lambda x: spoiling(mask_of(x.shape[:-1]), x.__getitem__),
        lambda x: spoiling(torch.tensor([2, 1]), x.__getitem__),
        lambda x: spoiling(torch.randn(CLASSES), x.add),
    ],
    ids=["mask", "positions", "bias"],
)
def test_a_later_write_to_an_operand_changes_no_logit(change):
    found, fused = [], []
    for head in (lazy_head(fused), linear):
        rows = change(head(*leaves()[:3])).reshape(-1, CLASSES)
        found.append((cross_entropy(rows, torch.randint(CLASSES, rows.shape[:1])), torch.tensor(rows.tolist())))
    torch.testing.assert_close(*found)
    assert fused


def test_a_mask_that_does_not_fit_gets_torchs_own_error():
    with pytest.raises(IndexError, match="shape of the mask"):
        lazy_head([])(*leaves()[:3])[torch.ones(3, 4, dtype=torch.bool)]
