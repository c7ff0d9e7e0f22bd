import pytest
import torch
from torch.nn import functional

from runner.optimize import recompute
from runner.undo import UndoLog

OPTIONS = [
    {},
    {"reduction": "sum", "ignore_index": 3},
    {"reduction": "none", "label_smoothing": 0.1},
    {"weight": torch.arange(11.0).double()},
]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("penalised", [False, True])
def test_a_loss_by_rows_is_torchs_loss(options, penalised, monkeypatch):
    def loss_and_gradient():
        loss = functional.cross_entropy(logits, labels, **options)
        (grad,) = torch.autograd.grad(loss.square().sum(), logits, create_graph=penalised)
        return loss, torch.autograd.grad(grad.square().sum(), logits)[0] if penalised else grad

    torch.manual_seed(0)
    logits, labels = torch.randn(23, 11).double().requires_grad_(), torch.randint(11, (23,))
    labels[::4] = options.get("ignore_index", -100)
    expected = loss_and_gradient()
    monkeypatch.setattr(recompute, "LOGIT_BYTES_AT_ONCE", 5 * 11 * 8)
    with UndoLog() as undo:
        recompute.recompute(None, undo)
        found = loss_and_gradient()
    torch.testing.assert_close(found, expected)
    assert (type(found[0].grad_fn) is type(expected[0].grad_fn)) == ("weight" in options)
