"""Models with repeated blocks, each reached in another way than by a plain call."""

import torch
from torch import nn
from torch.nn import functional

from tests.optimize.compile.workloads import Model, Trunk


class Wrapper(nn.Module):
    def __init__(self, step, **parts):
        super().__init__()
        self.step = step
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, tokens):
        return self.step(self, tokens)


def through_forward(self, tokens):
    return self.model.forward(tokens)[1] * 2


def past_the_model(self, tokens):
    return self.model.trunk(tokens).square().mean()


def through_the_class(self, tokens):
    return Trunk.forward(self.model.trunk, tokens).square().mean()


def with_its_own_loop(self, tokens):
    x = self.model.trunk.embedding(tokens)
    for block in self.model.trunk.blocks:
        x = block.forward(x)
    return x.square().mean()


def in_two_halves(self, tokens):
    total = 0
    for half in tokens.chunk(2):
        total += self.model(half)[1]
    return total


def with_a_teacher(self, tokens):
    return functional.mse_loss(self.model(tokens)[0], self.teacher(tokens)[0].detach())


def with_a_spare_model(self, tokens):
    return self.model(tokens)[1]


def round_the_blocks(self, tokens):
    x = self.model.trunk.embedding(tokens)
    for block in self.model.trunk.blocks:
        x = type(block).forward(block, x)
    return x.square().mean()


def wrapped(device, dtype, step, layers=3):
    parts = {"model": Model(layers)}
    if step == "with_a_teacher":
        parts["teacher"] = Model(layers)
    if step == "with_a_spare_model":
        parts["spare"] = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2)) for _ in range(2)))
    return Wrapper(globals()[step], **parts).to(device, dtype), (torch.randint(50, (2, 12)).to(device),)


def in_a_sequence(device, dtype, layers=3):
    model = nn.Sequential(Trunk(layers, 0.0), nn.Linear(32, 4))
    return model.to(device, dtype), (torch.randint(50, (2, 12)).to(device),)


def in_a_closure(device, dtype, layers=3):
    model = Model(layers).to(device, dtype)
    return (lambda tokens: model(tokens)[0].square().mean()), (torch.randint(50, (2, 12)).to(device),)


def data_parallel(device, dtype, layers=3):
    model = nn.parallel.DistributedDataParallel(Model(layers).to(device, dtype))
    return model, (torch.randint(50, (2, 12)).to(device),)


def lora(device, dtype, layers=3, task=None):
    import peft
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes)
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type=task, init_lora_weights=False)
    with torch.device(device):
        tokens = torch.randint(50, (2, 12))
        model = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapter)
    return model.to(dtype), {"input_ids": tokens, "labels": tokens}
