import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from runner.optimize.compile.regions import find_regions
from tests.optimize.compile.workloads import Block, Model


def copies_by_type(model):
    counts = {}
    for paths in find_regions(model).groups:
        counts.setdefault(type(model.get_submodule(paths[0])).__name__, []).append(len(paths))
    return counts


def test_the_loop_stays_eager_and_the_head_goes_with_the_root():
    plan = find_regions(Model(layers=3))
    assert plan.groups == [["trunk.embedding"], ["trunk.blocks.0", "trunk.blocks.1", "trunk.blocks.2"]]
    assert (plan.loops, plan.heads, plan.final_head) == (["trunk"], [""], "")


def test_blocks_need_no_list():
    model = nn.Module()
    model.first, model.second, model.loss = Block(), Block(), nn.MSELoss()
    plan = find_regions(model)
    assert plan.groups == [["first", "second"], ["loss"]]
    assert plan.heads == []


@pytest.mark.parametrize("workload", [torch.sin, Model(layers=1), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))])
def test_nothing_repeats(workload):
    assert find_regions(workload) is None


def test_an_encoder_decoder_shares_parts_between_its_halves():
    with torch.device("meta"):
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(num_layers=4))
    counts = copies_by_type(model)
    # Only the first block of each half has a table of position biases.
    assert counts["T5LayerSelfAttention"] == [2, 6]
    assert (counts["T5LayerFF"], counts["T5LayerCrossAttention"]) == ([8], [4])


def test_a_stage_of_a_convolutional_network_is_opened():
    config = transformers.ResNetConfig(depths=[3, 4], hidden_sizes=[16, 32], embedding_size=8)
    with torch.device("meta"):
        model = transformers.ResNetForImageClassification(config)
    # A stage's first layer changes the width, so it has no twin.
    assert copies_by_type(model)["ResNetBottleNeckLayer"] == [1, 2, 1, 3]


def grow(shape):
    if isinstance(shape, int):
        return nn.Linear(shape, shape, device="meta")
    kind, children, copies = shape
    modules = [grow(child) for _ in range(copies) for child in children]
    if kind == "list":
        return nn.ModuleList(modules)
    parent = nn.Module()
    for position, module in enumerate(modules):
        parent.add_module(f"part{position}", module)
    return parent


shapes = st.recursive(
    st.integers(1, 3),
    lambda inner: st.tuples(
        st.sampled_from(["list", "module"]), st.lists(inner, min_size=1, max_size=3), st.integers(1, 2)
    ),
    max_leaves=8,
)


def dotted(path):
    return f".{path}." if path else "."


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(shapes, min_size=1, max_size=3))
def test_each_weight_is_compiled_in_exactly_one_place(children):
    model = grow(("module", children, 1))
    if plan := find_regions(model):
        regions = [path for paths in plan.groups for path in paths]
        for name, _ in model.named_parameters():
            owners = [
                path for path in (*plan.heads, *plan.wrappers, *plan.loops) if f".{name}".startswith(dotted(path))
            ]
            in_a_head = max(owners, key=len, default=None) in plan.heads
            assert in_a_head + sum(name.startswith(f"{path}.") for path in regions) == 1


def test_whole_blocks_keep_t5s_layers_together():
    with torch.device("meta"):
        model = transformers.T5Model(transformers.T5Config(num_layers=3))
    groups = find_regions(model, whole_blocks=True).groups
    blocks = [paths for paths in groups if type(model.get_submodule(paths[0])).__name__ == "T5Block"]
    # The first of each stack also holds the table of position biases.
    assert list(map(len, blocks)) == [1, 2, 1, 2]


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_tied_head_gives_the_rotary_table_no_graph(is_tied):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=8, tie_word_embeddings=is_tied))
    assert copies_by_type(model) == {"Embedding": [1], "LlamaDecoderLayer": [2], "LlamaRMSNorm": [1]}
