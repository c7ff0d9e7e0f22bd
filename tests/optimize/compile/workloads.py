"""Small workloads and back ends, some of them wrong on purpose."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH = 32


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.before, self.after = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.dropout = dropout

    def forward(self, x):
        heads = self.before(x).unsqueeze(1)
        mixed = functional.scaled_dot_product_attention(heads, heads, heads).squeeze(1)
        return x + functional.dropout(torch.tanh(self.after(mixed)), self.dropout, self.training)


class Trunk(nn.Module):
    def __init__(self, layers, dropout):
        super().__init__()
        self.embedding = nn.Embedding(50, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(layers))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return x


class Model(nn.Module):
    def __init__(self, layers=3, dropout=0.0):
        super().__init__()
        self.trunk, self.head = Trunk(layers, dropout), nn.Linear(WIDTH, 50)

    def forward(self, tokens):
        logits = self.head(self.trunk(tokens))
        return logits, functional.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())


def model(device, dtype, layers=3, dropout=0.0, length=12):
    return Model(layers, dropout).to(device, dtype), (torch.randint(50, (2, length)).to(device),)


def matrices(count, device, dtype):
    return tuple(torch.randn(8, 8).to(device, dtype) for _ in range(count))


def product(device, dtype):
    """Inductor calls a library for it, so it compiles with no C++ compiler's time."""
    return (lambda a, b: a @ b), matrices(2, device, dtype)


def sine(device, dtype):
    return (lambda x: torch.sin(x) * 2), matrices(1, device, dtype)


def in_place(device, dtype):
    return (lambda x, y: x.add_(y)), matrices(2, device, dtype)


def root_of_negatives(device, dtype):
    return (lambda x: (-1 - x * x).sqrt()), matrices(1, device, dtype)


def cancelling(device, dtype):
    """bf16 holds multiples of 32 near 4,096, so nothing is left of x."""
    return (lambda x: (x + 4096) - 4096), matrices(1, device, dtype)


def masked_row(device, dtype):
    """fp64's lowest number is -inf in fp32, and the softmax of a row of those is NaN."""
    return (lambda x: (x + torch.finfo(x.dtype).min).float().softmax(-1)), matrices(1, device, dtype)


def stored_mask(device, dtype):
    mask = torch.full((8, 8), torch.finfo(dtype).min, device=device, dtype=dtype).triu(1)
    return (lambda x: x + mask), matrices(1, device, dtype)


def with_break(device, dtype):
    def step(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    return step, matrices(1, device, dtype)


def break_in_a_loop(device, dtype):
    def loop(x):
        for _ in range(2):
            x = x.sin()
            torch._dynamo.graph_break()
        return x

    return (lambda x: loop(x.cos()).tanh()), matrices(1, device, dtype)


def disabled(device, dtype):
    heavy = torch.compiler.disable(lambda x: x @ x)
    return (lambda x: heavy(x).sin()), matrices(1, device, dtype)


def nothing_to_trace(device, dtype):
    return (lambda x: x), matrices(1, device, dtype)


def many_shapes(device, dtype):
    """Its one block meets twelve sizes in a step."""

    class Sizes(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4)) for _ in range(2))

        def forward(self, x):
            return [self.blocks[0](x[:rows]) for rows in range(1, 13)]

    return Sizes().to(device, dtype), (torch.randn(12, 4).to(device, dtype),)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x.sin() if self.calls < 3 else x.cos()


def counts_its_calls(device, dtype):
    return Counting(), matrices(1, device, dtype)


class Breaking(nn.Module):
    def forward(self, x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()


def break_in_a_sequence(device, dtype):
    return nn.Sequential(nn.Linear(8, 8), Breaking(), nn.Linear(8, 8)).to(device, dtype), matrices(1, device, dtype)


def break_in_a_checkpoint(device, dtype):
    block = Breaking()
    return (lambda x: checkpoint(block, x, use_reentrant=False).tanh()), matrices(1, device, dtype)


def class_of_its_own(device, dtype):
    """Each build has a new class, which Dynamo traces anew."""

    class Local(nn.Module):
        def forward(self, x):
            return torch.tanh(x)

    return Local(), matrices(1, device, dtype)


class _Wrong(torch.autograd.Function):
    @staticmethod
    def forward(context, x, forward_scale, backward_scale):
        context.scale = backward_scale
        return x * forward_scale

    @staticmethod
    def backward(context, gradient):
        return gradient * context.scale, None, None


def _with_wrong_tanh(graph, forward_scale, backward_scale):
    def wrong_tanh(x):
        return _Wrong.apply(torch.tanh(x), forward_scale, backward_scale)

    for node in graph.graph.find_nodes(op="call_function", target=torch.tanh):
        node.target = wrong_tanh
    graph.recompile()
    return graph.forward


def wrong_forward(graph, inputs):
    return _with_wrong_tanh(graph, 1.2, 1.0)


def wrong_backward(graph, inputs):
    return _with_wrong_tanh(graph, 1.0, 1.2)


def gives_nan(graph, inputs):
    return _with_wrong_tanh(graph, float("nan"), 1.0)


def raises(graph, inputs):
    raise ValueError("this back end compiles nothing")


def describe_graph(call):
    if call.phase == "after":
        call.attach("note.txt", f"{len(call.arguments['inputs'])} inputs")
        return {"is_callable": callable(call.result), "event": "not mine to set"}
    return None


def failing_resolver(call):
    raise KeyError("oops")
