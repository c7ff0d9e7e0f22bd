"""A user's file: operators of their own, and right and wrong candidates."""

import torch

from runner.stages.workload.operators import Operator


def fused_softmax(x, dim):
    weights = (x.float() - x.float().amax(dim, keepdim=True)).exp()
    return (weights / weights.sum(dim, keepdim=True)).to(x.dtype)


def softmax_over_the_wrong_dim(x, dim):
    return x.softmax(0)


def relu_with_no_gate_on_its_gradient(x):
    return x + (x.relu() - x).detach()


def asks_for_a_petabyte(x):
    return torch.empty(2**50, dtype=torch.uint8, device=x.device)


add_relu = Operator(
    "add_relu",
    lambda x, y: (x + y).relu(),
    inputs=lambda make, shape: (make(shape), make(shape)),
    shapes=[(8, 8), (4, 32)],
    dtypes=["fp32", torch.int32],
    candidate=lambda x, y: x.add_(y).relu_(),
)
