from functools import partial

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

from runner.errors import RunError
from runner.optimize.compile.side_outputs import with_side_outputs_detached


def head(x):
    logits = x.sin()
    return logits, logits.square().sum()


def test_the_backward_takes_a_gradient_for_the_loss_alone():
    tangents = []

    def note_tangents(graph, inputs):
        tangents.extend(node.meta["val"].shape for node in graph.graph.nodes if node.name.startswith("tangents"))
        return graph

    backend = aot_autograd(fw_compiler=lambda graph, inputs: graph, bw_compiler=note_tangents)
    compiled = torch.compile(head, backend=partial(with_side_outputs_detached, backend))
    x = torch.randn(5, requires_grad=True)
    logits, loss = compiled(x)
    loss.backward()
    assert tangents == [()]
    torch.testing.assert_close((logits, x.grad), (x.sin(), (2 * x).sin()))
    with pytest.raises(RunError, match="only reported"):
        compiled(x)[0].sum().backward()
