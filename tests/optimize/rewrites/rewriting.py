"""Compiles a function with the rewrites, and compares it with eager."""

import os
from contextlib import contextmanager

import torch

from runner.devices.detect import device_class
from runner.dtypes import DType
from runner.optimize.ops.registry import Registry
from runner.optimize.ops.witness import Witness
from runner.optimize.rewrites.rewriter import Rewriter
from runner.undo import UndoLog

DEVICE = os.environ.get("KERNEL_DEVICE", "cpu")
DTYPE = torch.float32 if DEVICE == "cpu" else torch.bfloat16
ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


def random(*shape, scale=1.0, dtype=DTYPE):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype).requires_grad_()


def result_and_grads(function, inputs, leaves):
    result = function(*inputs)
    grad = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result)
    return [result, *torch.autograd.grad(result, leaves, grad, allow_unused=True, materialize_grads=True)]


def assert_agree(found, expected, rounding=None):
    for position, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        allowed = (rounding or ROUNDING[expected[0].dtype]) * theirs.float().norm()
        assert (ours.float() - theirs.float()).norm() <= allowed, f"result or gradient {position}"


class Rewritten:
    def __init__(self, undo):
        self.witness, self.graphs = Witness(), []
        self.rewriter = Rewriter(Registry(device_class(DEVICE)(0), DType(weights="bfloat16"), undo), self.witness, 1)

    @property
    def applied(self):
        return {swap.op for swap in self.witness.swaps}

    @property
    def reasons(self):
        return " ".join(each.reason for each in self.witness.not_swapped)

    def compile(self, function, backend="eager", **options):
        def rewritten(graph, inputs):
            self.rewriter(graph)
            self.graphs.append(graph.code)
            return torch._dynamo.lookup_backend(backend)(graph, inputs)

        return torch.compile(function, backend=rewritten, **({"dynamic": False} | options))

    def __call__(self, function, *inputs, parameters=(), rounding=None, **options):
        """Gives the rewrites that were applied, once the result and each gradient are found to be eager's."""
        leaves = [each for each in (*inputs, *parameters) if torch.is_tensor(each) and each.requires_grad]
        found = result_and_grads(self.compile(function, **options), inputs, leaves)
        assert_agree(found, result_and_grads(function, inputs, leaves), rounding)
        return self.applied


@contextmanager
def rewriting():
    torch.manual_seed(0)
    torch.compiler.reset()
    with UndoLog() as undo:
        yield Rewritten(undo)
