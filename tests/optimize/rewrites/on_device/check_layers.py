"""MLPs, projections, experts and dropout against the same code in eager, and whole blocks of transformers' models."""

import pytest
import torch
from torch.nn import functional
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from runner import api
from runner.flops.counter import count
from runner.optimize.kernels import epilogues
from runner.optimize.kernels.dropout import dropout_factors, matrix_draws
from runner.optimize.rewrites.ops.attention import attention
from runner.optimize.rewrites.ops.experts import experts
from runner.optimize.rewrites.ops.linears import mlp, projections
from tests.benchmarks import families
from tests.optimize.rewrites.rewriting import DEVICE, DTYPE, assert_agree, random, result_and_grads

WIDTH, HIDDEN = 72, 136
ACTIVATIONS = {
    "gelu": lambda x: x * 0.5 * (1.0 + torch.erf(x / 2**0.5)),
    "gelu_tanh": lambda x: 0.5 * x * (1.0 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))),
    "silu": lambda x: x * torch.sigmoid(x),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": lambda x: functional.relu(x, inplace=True),
    "relu2": lambda x: torch.square(functional.relu(x)),
}


def layers(dtype=DTYPE):
    shapes = [(HIDDEN, WIDTH), (HIDDEN,), (WIDTH, HIDDEN), (WIDTH,)]
    return [random(3, 50, WIDTH, dtype=dtype), *(random(*shape, scale=0.1, dtype=dtype) for shape in shapes)]


def mlp_with(activation):
    return lambda x, up, bias, down, last: linear(activation(linear(x, up, bias)), down, last)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_known_by_its_values(rewrite, name):
    assert rewrite(mlp_with(ACTIVATIONS[name]), *layers()) == {"mlp"}, rewrite.reasons
    assert f"'{name}'" in rewrite.graphs[0]


@pytest.mark.parametrize("name", epilogues.GATES)
def test_a_gate_in_the_second_half_of_one_layer(rewrite, name):
    def gated(x, both, down):
        up, gate = (x @ both).chunk(2, dim=-1)
        result = (up * ACTIVATIONS[name](gate)) @ down.T
        result += x
        return result

    weights = random(WIDTH, 2 * HIDDEN, scale=0.1), random(WIDTH, HIDDEN, scale=0.1)
    assert rewrite(gated, random(150, WIDTH), *weights, backend="aot_eager" if name == "silu" else "eager") == {
        "mlp"
    }, rewrite.reasons


@pytest.mark.parametrize(
    "activation",
    [
        lambda x: functional.gelu(x).clamp(max=10),
        lambda x: x * torch.sigmoid(1.7 * x),
        lambda x: x * x.detach().sigmoid(),
    ],
)
def test_a_nearly_known_activation_stays(rewrite, activation):
    assert not rewrite(mlp_with(activation), *layers())


@pytest.mark.parametrize("is_normed", [False, True])
def test_the_residual_goes_into_the_last_matmul_or_into_a_norm(rewrite, is_normed):
    def block(x, up, bias, down, last, residual):
        total = residual + mlp_with(functional.gelu)(x, up, bias, down, last)
        return functional.layer_norm(total, (256,)) if is_normed else total

    inputs = [*layers()[:3], random(256, HIDDEN, scale=0.1), random(256), random(3, 50, 256)]
    assert "mlp" in rewrite(block, *inputs, backend="aot_eager"), rewrite.reasons
    assert ("residual = l_residual_" in rewrite.graphs[0]) != is_normed and " + " not in rewrite.graphs[0]


def scaled_layer(x, weight, bias, factors):
    return x + factors * functional.dropout(linear(x, weight, bias), 0.0)


@pytest.mark.parametrize("shape", [(WIDTH,), (1, 1, WIDTH)])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_layer_scale_goes_into_the_weight(rewrite, shape, is_mixed):
    shapes = [(3, 50, WIDTH), (WIDTH, WIDTH), (WIDTH,), shape]
    inputs = [random(*each, scale=0.3, dtype=torch.float32 if is_mixed else DTYPE) for each in shapes]
    # Training starts from factors as small as these.
    inputs[3].data[..., :8] *= 1e-6
    code = torch.autocast(DEVICE, torch.bfloat16, enabled=is_mixed)(scaled_layer)
    assert rewrite(code, *inputs, backend="aot_eager", rounding=0.03 if is_mixed else None) == {"layer_scale"}


def test_layer_scale_stays_where_the_weight_would_cost_more(rewrite):
    x, weight, bias, factors = random(3, 50, WIDTH), random(WIDTH, WIDTH, scale=0.1), random(WIDTH), random(WIDTH)
    assert not rewrite(scaled_layer, x, weight.detach(), bias, factors)
    assert not rewrite(scaled_layer, random(3, 5, WIDTH), weight, bias, factors)
    assert not rewrite(scaled_layer, x, weight, bias, random(3, 1, WIDTH))
    assert not rewrite(lambda *given: linear(*given[:3]) * given[3], x, weight[:1], bias[:1], factors)
    assert not rewrite.reasons


def test_a_rewrite_steps_aside_for_a_reader_and_for_a_write(rewrite):
    def read_inside(x, up, bias, down, last):
        hidden = linear(x, up, bias).relu()
        return linear(hidden, down, last) + hidden.mean()

    def written_between(x, up, bias, down, last):
        x, frozen = x.clone(), down.detach().T.clone()
        first = linear(x, up.detach())
        x[0] = 1
        return first + linear(x, frozen)

    assert not rewrite(read_inside, *layers()) | rewrite(written_between, *layers())
    assert "reads a value from inside" in rewrite.reasons and "in place" in rewrite.reasons


def test_a_wrong_kernel_is_caught(rewrite, monkeypatch):
    kind = type(epilogues.epilogues_for(torch.device(DEVICE)))
    sound = kind.activated_grads
    monkeypatch.setattr(kind, "activated_grads", lambda *given: [1.1 * each for each in sound(*given)])
    assert not rewrite(mlp_with(functional.gelu), *layers())
    assert "differs from the model's code by 0.1" in rewrite.reasons


def test_autocast_checkpoints_and_changing_shapes(rewrite):
    def step(*given):
        with torch.autocast(DEVICE, torch.bfloat16):
            return checkpoint(mlp_with(functional.gelu), *given, use_reentrant=False)

    x, *weights = layers(torch.float32)
    for rows in (x, random(5, 31, WIDTH, dtype=torch.float32)):
        assert rewrite(step, rows, *weights, backend="aot_eager", dynamic=None) == {"mlp"}, rewrite.reasons
    assert len(rewrite.graphs) == 2 and not rewrite.reasons


def test_gpt2s_mlp_with_changing_shapes(rewrite):
    with torch.device(DEVICE):
        model, _ = families.text("gpt2", (1, 1), 1, n_embd=WIDTH, n_head=1, vocab_size=8, resid_pdrop=0.0)
    layer = model.transformer.h[0].mlp.to(DTYPE)
    for x in (random(3, 50, WIDTH), random(2, 31, WIDTH)):
        rewrite(layer.forward, x, parameters=[*layer.parameters()], dynamic=None)
    assert ["mfu_runner.mlp" in each for each in rewrite.graphs] == [True, True], rewrite.reasons


def test_experts_with_more_tiles_than_processors(rewrite):
    """A program then meets groups of several depths, and empty ones."""
    ends, (grads, x) = [0, 1, 1, 700, 701, 765, 1000, 1000, 1100, 2000], (random(2100, n).detach() for n in (1032, 520))
    groups = epilogues.Groups(*[torch.tensor(ends, dtype=torch.int32, device=DEVICE)] * 3)
    members = torch.bucketize(torch.arange(2100, device=DEVICE), groups.ends, right=True)
    expected = torch.stack([grads[members == each].T @ x[members == each] for each in range(len(ends))])
    assert_agree([epilogues.epilogues_for(x.device).weight_grads(grads, x, groups)], [expected])


def test_dropout_in_an_mlp_and_after_it(rewrite):
    def dropping(x, up, down):
        return functional.dropout(linear(functional.dropout(linear(x, up).relu(), 0.25), down), 0.5)

    x = random(256, 64).detach().abs().add(1).requires_grad_()
    identity = torch.eye(64, device=DEVICE, dtype=DTYPE)
    result = rewrite.compile(dropping, backend="aot_eager")(x, identity, identity.clone())
    result.sum().backward()
    assert rewrite.applied == {"mlp", "dropout"}
    assert (result != 0).float().mean().item() == pytest.approx(0.75 * 0.5, abs=0.02)
    assert_agree([result, x.grad], [x * (result != 0) / 0.375, ((result != 0) / 0.375).to(DTYPE)])


def test_experts_with_idle_ones_and_choices_for_other_ranks(rewrite):
    inputs = [random(70, 64), random(70, 2), random(4, 2 * HIDDEN, 64, scale=0.1), random(4, 64, HIDDEN, scale=0.1)]
    choices = torch.tensor([0, 0, 0, 0, 0, 0, 3, 4], device=DEVICE)[torch.randint(8, (70, 2))]

    def every_expert(x, weights, gate_up, down):
        gate, up = (x @ gate_up.mT).chunk(2, -1)
        shares = (functional.one_hot(choices, 5)[..., :4] * weights[..., None]).sum(1)
        return ((functional.silu(gate) * up) @ down.mT * shares.T[..., None]).sum(0)

    found = result_and_grads(lambda x, *rest: experts.overload(x, choices, *rest, "silu"), inputs, inputs)
    assert_agree(found, result_and_grads(every_expert, inputs, inputs))


@pytest.mark.parametrize("rank", [12, 72])
def test_an_adapter_on_a_layer_of_several_tiles(rewrite, rank):
    inputs = [random(150, WIDTH), *(random(*shape, scale=0.1) for shape in [(600, WIDTH), (rank, WIDTH), (600, rank)])]
    found = result_and_grads(lambda x, w, a, b: projections.overload(x, [w], [None], [a], [b], [2.0]), inputs, inputs)
    assert_agree(found, result_and_grads(lambda x, w, a, b: x @ w.T + 2 * x @ a.T @ b.T, inputs, inputs))


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    targets = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]
    return get_peft_model(model, LoraConfig(r=4, lora_alpha=6, target_modules=targets, init_lora_weights=False))


SMALL = families.sized(64, 128, 2, 1, 128, head_dim=32)
MODELS = {
    "gemma3_text": ({**SMALL, "sliding_window": 8}, {"attention", "mlp", "projections", "norm", "rope"}),
    # Heads this wide stay with torch's attention.
    "mixtral": ({**SMALL, "num_local_experts": 2, "head_dim": 136}, {"experts", "projections", "norm", "rope"}),
    "llama": (SMALL, {"mlp", "projections", "norm", "rotary_attention"}),
    "gpt_neox": (SMALL, {"mlp", "norm", "rotary_attention"}),
    "phi3": ({**SMALL, "pad_token_id": 0}, {"mlp", "norm", "rotary_attention"}),
    "cohere": (SMALL, {"mlp", "projections", "rotary_attention"}),
}


@pytest.mark.parametrize("family", MODELS)
def test_a_block_of_transformers_keeps_its_gradients(rewrite, family):
    with torch.device(DEVICE):
        model, inputs = families.text(family, (1, 24), 1, **MODELS[family][0])
        model = with_lora(model) if family == "llama" else model
    # torch's grouped matmul takes only bf16.
    model.to(torch.bfloat16 if family == "mixtral" else DTYPE)
    weights = [each for each in model.parameters() if each.requires_grad]
    expected = result_and_grads(lambda: model(**inputs).logits, (), weights)
    (block,) = families.blocks_of(model)
    block.forward = rewrite.compile(block.forward, backend="aot_eager")
    assert_agree(result_and_grads(lambda: model(**inputs).logits, (), weights), expected)
    assert rewrite.applied == MODELS[family][1], rewrite.reasons


def adaptive(x, branch, out, bias, gate, scale, shift):
    x = x + gate * linear(branch, out, bias)
    return (functional.layer_norm(x, (WIDTH,)) * (1 + scale) + shift) * x


def after_the_sum(x, branch, out, bias, gate, scale, shift):
    return functional.layer_norm(branch @ out + bias + x, (WIDTH,), scale[0, 0], shift[0, 0], 1e-3)


def beside_the_residual(x, branch, out, bias, gate, scale, shift):
    normed = (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + bias.float())).type_as(x)
    return x + normed.sin()


@pytest.mark.parametrize("code", [adaptive, after_the_sum, beside_the_residual])
def test_a_norm_with_what_surrounds_it(rewrite, code):
    inputs = [random(2, 9, WIDTH), random(2, 9, WIDTH), random(WIDTH, WIDTH, scale=0.1), random(WIDTH)]
    assert rewrite(code, *inputs, *(random(2, 1, WIDTH) for _ in range(3)), backend="aot_eager") == {"norm"}, (
        rewrite.reasons
    )
    assert not any(each in rewrite.graphs[0] for each in ("layer_norm", "rsqrt", " 1 + "))


def after_a_convolution(x, up, bias, down, last, writes=False):
    total = x + mlp_with(functional.gelu)(functional.layer_norm(x, (WIDTH,)), up, bias, down, last)
    if writes:
        total.contiguous().zero_()
    return total


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_transposed_input_is_rewritten_and_its_result_keeps_its_strides(rewrite, dynamic):
    inputs = [random(3, WIDTH, 50).mT, *layers()[1:]]
    for each in inputs[1:]:
        torch._dynamo.mark_static(each)
    applied = rewrite(after_a_convolution, *inputs, backend="aot_eager", dynamic=dynamic)
    assert applied == {"transposed_input", "norm", "mlp"}, rewrite.reasons
    assert rewrite.compile(after_a_convolution)(*inputs).stride() == after_a_convolution(*inputs).stride()


def test_a_transposed_input_stays_where_a_write_could_tell(rewrite):
    assert "transposed_input" not in rewrite(after_a_convolution, random(3, WIDTH, 50).mT, *layers()[1:], True)


def test_dropout_before_a_norm_is_the_same_in_both_passes(rewrite):
    inputs = [random(1, 12, WIDTH), random(1, 12, WIDTH), random(WIDTH)]
    torch.manual_seed(1)
    factors = dropout_factors(*matrix_draws([12], WIDTH, torch.device(DEVICE)), 0.25).to(DTYPE)
    torch.manual_seed(1)
    ours = rewrite.compile(lambda x, y, bias: functional.layer_norm(x + functional.dropout(y + bias, 0.25), (WIDTH,)))
    expected = result_and_grads(
        lambda x, y, bias: functional.layer_norm(x + (y + bias) * factors, (WIDTH,)), inputs, inputs
    )
    assert_agree(result_and_grads(ours, inputs, inputs), expected)
    assert rewrite.applied == {"norm"}


def test_embeddings_as_matmuls(rewrite):
    video = random(2, 3, 4, 9, 8), random(16, 3, 2, 4, 4, scale=0.1), random(16)
    assert not rewrite(lambda *given: functional.conv3d(*given, stride=2), *video)
    assert rewrite(lambda *given: functional.conv3d(*given, stride=(2, 4, 4)), *video) == {"patches"}, rewrite.reasons
    assert "small_table" in rewrite(
        lambda *given: functional.embedding(*given), torch.randint(4, (40, 40), device=DEVICE), random(4, 3)
    )


def test_optimize_rewrites_a_model_written_by_hand(rewrite):
    with torch.device(DEVICE):
        model = families.DiT(2, width=64, heads=2).to(DTYPE)
        model.positions.data = model.positions.data[:4]
        inputs = (random(2, 4, 16), random(2, 4, 16), torch.arange(2), torch.arange(2))
    expected = result_and_grads(lambda: model(*inputs)["loss"], (), inputs[:1])
    optimization = api.optimization_of(api.optimize(model, backend="aot_eager", fuse_from=1, quiet=True))
    try:
        assert_agree(result_and_grads(lambda: model(*inputs)["loss"], (), inputs[:1]), expected, 0.03)
    finally:
        optimization.undo()
    assert {each.op for each in optimization.applied} >= {"attention", "mlp", "norm", "projections", "torch.compile"}


def test_the_counter_knows_the_work_of_our_operators(rewrite):
    def flops(op, *arguments):
        return count(lambda: op.overload(*arguments).sum().backward()).model

    x, up, bias, down, _ = layers()
    assert (
        flops(mlp, x, [up, down], [bias], [None] * 2, [None] * 2, [1.0] * 2, "gelu", 0.0) == 12 * 150 * WIDTH * HIDDEN
    )
    choices, weights = torch.randint(3, (10, 2), device=DEVICE), (random(10, 2), random(3, 128, 64), random(3, 64, 64))
    assert flops(experts, random(10, 64), choices, *weights, "silu") == 6 * 20 * 3 * 64 * 64
    window = torch.ones(8, 8, dtype=torch.bool, device=DEVICE).tril().triu(-1)
    packed, layout = [random(1, 8, 6, 16)], [0, 2, 4, 2, 2, 1]
    assert flops(attention, packed, window, None, False, 1.0, None, 0.0, layout) == 12 * 2 * 15 * 16
