"""Builders for `workload=callable`."""

import functools
from dataclasses import dataclass

import torch

from runner.pipeline import Stage

BUILT_ON = []


def unseen(a, b):
    return torch.empty_like(a) if a.is_meta else torch.from_numpy(a.detach().float().numpy() @ b.float().numpy())


def hidden_product(device, dtype):
    return (lambda a, b: unseen(a, b)), tuple(torch.ones(8, 8, device=device, dtype=dtype) for _ in range(2))


def positive_rows(device, dtype):
    """How much work there is depends on values that meta cannot know."""
    BUILT_ON.append(device.type)
    layer = torch.nn.Linear(16, 16, device=device, dtype=dtype)
    x = torch.randn(10, 16, device=device, dtype=dtype).abs()
    x[3:] *= -1
    return (lambda x: layer(x[x[:, 0] > 0])), (x,)


def random_mask(device, dtype):
    q = torch.ones(1, 1, 8, 16, device=device, dtype=dtype)
    mask = (torch.rand(8, 8, device=device) < 2).tril()
    return torch.nn.functional.scaled_dot_product_attention, (q, q, q, mask)


def speech(device, dtype):
    layer = torch.nn.Linear(16, 5, device=device)

    def loss(x, frames):
        scores = layer(x[: int(frames)]).log_softmax(-1)
        letters = torch.tensor([[1, 2]], device=device)
        return torch.nn.functional.ctc_loss(scores, letters, frames, torch.tensor([2], device=device))

    return (lambda frames: loss(torch.ones(9, 1, 16, device=device), frames)), (torch.tensor([6], device=device),)


def own_autocast(device, dtype):
    return torch.autocast("cpu", torch.bfloat16)(lambda x: x @ x), (torch.ones(8, 8, device=device, dtype=dtype),)


def folds_its_weights_once(device, dtype):
    first, second, x = (torch.ones(size, 32, device=device, dtype=dtype) for size in (32, 32, 4))
    folded = functools.cache(lambda: first @ second)
    return (lambda x: x @ folded()), (x,)


def remembers_every_call(device, dtype):
    history = [torch.ones(1000, 8, device=device, dtype=dtype)]

    def step(x):
        history.append(x)
        return torch.cat(history) @ x.T

    return step, (torch.ones(1, 8, device=device, dtype=dtype),)


def two_layers(device, dtype):
    layers = [torch.nn.Linear(64, 64, device=device, dtype=dtype) for _ in range(2)]
    return torch.nn.Sequential(*layers), (torch.ones(8, 64, device=device, dtype=dtype),)


@dataclass
class FreezeFirst(Stage):
    def run(self, run, folder):
        for case in run.cases:
            case.add_transform(
                "swap", lambda each, undo: undo.set_attribute(each.module[0].weight, "requires_grad", False)
            )
