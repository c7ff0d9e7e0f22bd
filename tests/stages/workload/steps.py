"""Steps as users write them. Each model is two WIDTH x WIDTH layers, on ROWS rows."""

import math
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

WIDTH, ROWS = 16, 4
PARAMETERS = 2 * WIDTH * WIDTH
PRODUCT = 2 * ROWS * WIDTH * WIDTH
# Two products forward, two for the weights' gradients, and one between the layers.
TRAINING_FLOPS = 5 * PRODUCT
SEEN = []
LATEST = None


def layers(device, dtype):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False, device=device, dtype=dtype) for _ in range(2)))


def rows(device, dtype):
    return torch.randn(ROWS, WIDTH, device=device, dtype=dtype)


def loss_of(model, x):
    return model(x).square().mean()


def _loss_of_the_latest(x):
    return loss_of(LATEST, x)


class Trainer:
    def __init__(self, model):
        self.parts = {"net": model}
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def loss(self, x):
        return loss_of(self.parts["net"], x)

    __call__ = loss


@dataclass(slots=True)
class Slotted:
    model: nn.Module


def reaches(device, dtype, through):
    global LATEST
    model = LATEST = layers(device, dtype) if through == "global" else None
    model = model or layers(device, dtype)
    first, second = (layer.weight.detach().requires_grad_(through == "tensors") for layer in model)
    stack, slotted, space = list(model), Slotted(model), SimpleNamespace(inner=SimpleNamespace(model=model))
    function = {
        "closure": lambda x: loss_of(model, x),
        "global": _loss_of_the_latest,
        "partial": partial(loss_of, model),
        "default": lambda x, net=model: loss_of(net, x),
        "method": Trainer(model).loss,
        "object": Trainer(model),
        "forward": model.forward,
        "attribute": lambda x: loss_of(space.inner.model, x),
        "slot": lambda x: loss_of(slotted.model, x),
        "list": lambda x: stack[1](stack[0](x)),
        "decorated": torch.enable_grad()(lambda x: loss_of(model, x)),
        "tensors": lambda x: x @ first @ second,
        "plain_tensors": lambda x: x @ first @ second,
        "argument": loss_of,
    }[through]
    return function, (model, rows(device, dtype)) if through == "argument" else (rows(device, dtype),)


def returns(device, dtype, form):
    model = layers(device, dtype)

    def step(x):
        hidden = model[0](x)
        out = model[1](hidden)
        loss, auxiliary = out.square().mean(), hidden.mean()
        return {
            "last": (out, loss),
            "first": (loss, out.softmax(-1)),
            "named": {"out": out, "loss": loss},
            "terms": (loss * 0.25, loss * 0.25 + loss * 0.75, auxiliary),
            "auxiliary": (out, auxiliary),
        }[form]

    return step, (rows(device, dtype),)


def whole_step(device, dtype, update):
    model = layers(device, dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=update == "fused")
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

    def step(x):
        optimizer.zero_grad()
        loss = loss_of(model, x)
        if update == "functional":
            return torch.autograd.grad(loss, list(model.parameters()))
        loss.backward()
        if update == "by_hand":
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
        elif update != "none":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
        return loss.item() if update == "logged" else loss

    return step, (rows(device, dtype),)


def whole_step_of_blocks(device, dtype):
    from tests.optimize.compile.workloads import model

    net, inputs = model(device, dtype)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)

    def step(tokens):
        net(tokens)[1].backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, inputs


def with_grad_scaler(device, dtype):
    """Its first steps overflow fp16 and are skipped."""
    model, scaler = layers(device, torch.float32), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step(x):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = model(x).float().sum() * 4
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step, (rows(device, torch.float32),)


def gradient_penalty(device, dtype):
    model = layers(device, dtype)

    def step(x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().sum()

    return step, (rows(device, dtype),)


def made_in_the_step(device, dtype):
    model = cache(partial(layers, device, dtype))
    return (lambda x: model()(x)), (rows(device, dtype),)


def many_outputs(device, dtype):
    """The gradient of their sum, for the bias, is past fp16's 65,504."""
    return nn.Linear(2, 2, device=device, dtype=dtype), (torch.randn(70_000, 2, device=device, dtype=dtype),)


def steep(device, dtype):
    """Each weight's gradient is 1,000, so it overflows fp16 at a loss scale above 65."""
    weight = nn.Parameter(torch.ones(8, device=device, dtype=dtype))
    return (lambda x: (weight * x).float().sum()), (torch.full((8,), 1000.0, device=device, dtype=dtype),)


def gives(device, dtype, value, count):
    def step(x):
        return (x * 2).index_fill(0, torch.arange(count, device=device), float(value))

    return step, (torch.ones(1000, device=device, dtype=dtype),)


def nan_gradient(device, dtype):
    return (lambda x: (x * 0).sqrt()), (rows(device, dtype),)


def diverges(device, dtype):
    weight, calls = nn.Parameter(torch.ones(4, device=device, dtype=dtype)), iter(range(10**6))

    def step():
        weight.sum().backward()
        weight.data.mul_(math.nan if next(calls) == 3 else 1.0)

    return step, ()


def writes(device, dtype, how):
    """SEEN gets what each call finds, which is 1 at first."""
    held = torch.ones(1, 8, device=device, dtype=dtype)

    def note(x):
        SEEN.extend([] if x.is_meta else [(float(x.sum()) / 8, x.dim())])
        return x

    return {
        "argument": (lambda x: note(x).mul_(2), (held,)),
        "keyword": (lambda x: note(x).mul_(2), {"x": held}),
        "data": (lambda x: note(x).data.mul_(2), (held,)),
        "shape": (lambda x: note(x).unsqueeze_(0), (held,)),
        "closure": (lambda: note(held).mul_(2), ()),
        "object": (lambda batch: note(batch.x).mul_(2), (SimpleNamespace(x=held),)),
        "pop": (lambda batch: note(batch.pop("x")) * 2, ({"x": held},)),
        "replace": (lambda batch: setattr(batch, "x", note(batch.x) * 2), (SimpleNamespace(x=held),)),
    }[how]


def exponential_in_place(device, dtype):
    return torch.Tensor.exp_, (torch.zeros(2**20, device=device, dtype=dtype),)


def always_fp32(device, dtype):
    return layers(device, torch.float32), (rows(device, torch.float32),)


def casts(device, dtype, how):
    model = layers(device, torch.float32)

    def step(x):
        if how == "autocast":
            with torch.autocast("cpu", torch.bfloat16):
                return model(x)
        return functional.linear(x.to(dtype), model[0].weight.to(dtype)).float()

    return step, (rows(device, torch.float32),)


def switches(device, dtype, statement, on_meta=True):
    if on_meta or device.type != "meta":
        exec(statement)
    return layers(device, dtype), (rows(device, dtype),)
