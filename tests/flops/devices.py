import pytest
import torch

DEVICES = ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.cuda)]
on_each_device = pytest.mark.parametrize("device", DEVICES)


def tensors(device, *shapes, **options):
    return [torch.randn(shape, device=device, **options) for shape in shapes]


def backward_of(function, *args, **kwargs):
    def step():
        result = function(*args, **kwargs)
        (result[0] if isinstance(result, tuple) else result).sum().backward()

    return step
