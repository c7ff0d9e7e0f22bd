"""`api.optimize` against a plain copy of the same model, the ways that users train."""

import copy
import gc
import inspect
import os
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy

from runner import api
from runner.errors import InputError
from runner.optimize.fused import blocks, ops, optimizer
from runner.optimize.kernels.portable import Kernels
from runner.optimize.ops.declaration import declaration_of
from runner.torch_private import options
from runner.undo import UndoLog
from tests.scripts.programs import gpt

DEVICE = os.environ["KERNEL_DEVICE"]
BACKEND = "eager" if DEVICE == "cpu" else "inductor"
CLASSES = 41
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": CLASSES}
LLAMA_OPS = {"attention_inputs", "feed_forward", "linear_cross_entropy"}
UNDO = UndoLog()


def build(kind="llama", auto=transformers.AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=2, initializer_range=0.2, **SIZES, **settings)
    return auto.from_config(config).to(DEVICE)


def with_plain_copy(model, backend=BACKEND):
    plain = copy.deepcopy(model)
    assert api.optimize(model, backend=backend, fuse_from=1, quiet=True) is model
    UNDO.defer("an optimization", api.optimization_of(model).undo)
    return model, plain


def batch(rows=1, length=3):
    ids = torch.randint(3, CLASSES, (rows, length), generator=torch.Generator().manual_seed(length)).to(DEVICE)
    return {"input_ids": ids, "labels": ids.clone()}


def applied(model):
    return {entry.op for entry in api.optimization_of(model).applied}


def reasons(model):
    return " ".join(entry.reason for entry in api.optimization_of(model).passed_over)


def assert_same_step(model, plain, loss_of=None, tolerance=1e-4, **inputs):
    found = []
    for each in (model, plain):
        each.zero_grad()
        (loss := loss_of(each) if loss_of else each(**inputs).loss).backward()
        grads = [weight.grad for weight in each.parameters() if weight.grad is not None]
        whole = [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads]
        found.append((loss.detach(), torch.cat([grad.flatten() for grad in whole])))
    for ours, theirs in zip(*found, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.fixture(autouse=True, scope="module")
def undone():
    with UNDO:
        yield


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter takes as long over an idle program as over a busy one."""
    if DEVICE == "cpu":
        monkeypatch.setattr(blocks, "kernels_for", lambda _: Kernels(norm_programs=1))


@pytest.fixture(scope="module")
def llamas():
    return with_plain_copy(build())


def test_padded_packed_and_changing_batches(llamas):
    padded = batch(2, 3)
    padded["attention_mask"] = torch.tensor([[1, 1, 1], [1, 1, 0]], device=DEVICE)
    padded["labels"][padded["attention_mask"] == 0] = -100
    packed = batch(1, 4) | {"position_ids": torch.tensor([[0, 1, 0, 1]], device=DEVICE), "use_cache": False}
    limit = options.read("dynamo.recompile_limit")
    for inputs in (padded | {"num_items_in_batch": 17}, packed):
        assert_same_step(*llamas, **inputs)
    assert applied(llamas[0]) == LLAMA_OPS | {"torch.compile"}
    assert reasons(llamas[0]) == ""
    assert options.read("dynamo.recompile_limit") == limit


def test_the_model_is_saved_copied_and_generates_as_before(llamas):
    model, plain = llamas
    assert_same_step(model, plain, **batch())
    assert list(model.state_dict()) == list(plain.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert [vars(each).keys() for each in other.modules()] == [vars(each).keys() for each in plain.modules()]
        assert other.lm_head.weight is not model.lm_head.weight
    tokens = [each.generate(batch()["input_ids"], max_new_tokens=3, do_sample=False) for each in llamas]
    assert torch.equal(*tokens)


def test_the_check_calls_no_hook_of_a_weight_and_a_later_bias_counts():
    pair, grads = with_plain_copy(build()), ([], [])
    for each, seen in zip(pair, grads, strict=True):
        each.model.layers[0].mlp.up_proj.weight.register_hook(seen.append)
    assert_same_step(*pair, **batch())
    torch.testing.assert_close(*grads)
    for each in pair:
        each.model.layers[0].mlp.up_proj.bias = nn.Parameter(torch.ones(SIZES["intermediate_size"], device=DEVICE))
    with torch.compiler.set_stance("force_eager"):
        assert_same_step(*pair, **batch())


def test_a_copy_of_a_model_that_accelerate_has_wrapped_uses_its_own_weights(request):
    """As an EMA model or a reference model is made."""
    AcceleratorState._reset_state(reset_partial_state=True)
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    accelerator = Accelerator(mixed_precision="bf16", cpu=DEVICE == "cpu")
    copies = [copy.deepcopy(accelerator.prepare(each)) for each in with_plain_copy(build())]
    with torch.no_grad():
        for each in copies:
            each.lm_head.weight.neg_()
        torch.testing.assert_close(*(each(**batch()).loss for each in copies))


def test_a_hook_or_an_adapter_that_comes_later_takes_effect():
    model, plain = with_plain_copy(build())
    assert_same_step(model, plain, **batch())
    hooks = [
        each.model.layers[1].mlp.up_proj.register_forward_hook(lambda *call: 2 * call[2]) for each in (model, plain)
    ]
    assert_same_step(model, plain, **batch())
    assert "has a hook" in reasons(model)
    wrapped = []
    for hook, each in zip(hooks, (model, plain), strict=True):
        hook.remove()
        torch.manual_seed(0)
        wrapped.append(get_peft_model(each, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)))
    assert_same_step(*wrapped, **batch())
    assert api.optimization_of(wrapped[0]) is api.optimization_of(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(reentrant):
    def loss_of(each):
        with torch.autocast(DEVICE, torch.bfloat16):
            return each(**batch()).loss

    pair, calls = with_plain_copy(build()), declaration_of(ops.feed_forward)
    for each in pair:
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(*pair, loss_of, tolerance=0.05)
    before = calls.calls
    loss_of(pair[0]).backward()
    assert calls.calls - before == 2 * len(pair[0].model.layers)


def test_trainer_with_accumulation_over_uneven_labels(tmp_path):
    rows = [{name: each[0].cpu() for name, each in batch(1, 4).items()} for _ in range(2)]
    for count, row in enumerate(rows):
        row["labels"] = row["labels"].roll(count).masked_fill(torch.arange(4) < 2 * count, -100)
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=2, max_steps=1, logging_steps=1,
        learning_rate=1e-2, save_strategy="no", report_to=[], use_cpu=DEVICE == "cpu", disable_tqdm=True,
    )  # fmt: skip
    pair, logs = with_plain_copy(build()), []
    for each in pair:
        (trainer := transformers.Trainer(each, arguments, train_dataset=rows)).train()
        logs.append([line[name] for line in trainer.state.log_history[:1] for name in ("loss", "grad_norm")])
    assert logs[0] == pytest.approx(logs[1], rel=1e-3)
    assert applied(pair[0]) >= LLAMA_OPS


@pytest.mark.parametrize(
    ("kind", "auto", "settings"),
    [
        ("gemma2", "CausalLM", {"head_dim": 8, "num_key_value_heads": 1, "final_logit_softcapping": 0.7}),
        ("cohere", "CausalLM", {"logit_scale": 0.3, "eos_token_id": 2}),
        ("bert", "MaskedLM", {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}),
        ("esm", "MaskedLM", {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "pad_token_id": 1}),
        ("bart", "Seq2SeqLM", {"dropout": 0, "decoder_layers": 2, "decoder_attention_heads": 2}),
        ("t5", "Seq2SeqLM", {"d_ff": 24, "num_decoder_layers": 2, "dropout_rate": 0, "decoder_start_token_id": 0}),
    ],
)
def test_capped_scaled_biased_and_encoder_decoder_heads(kind, auto, settings):
    model = build(kind, getattr(transformers, f"AutoModelFor{auto}"), **settings)
    # ESM and BART add theirs after the head.
    for name, bias in model.state_dict().items():
        if name.endswith("bias") and bias.numel() == CLASSES:
            nn.init.normal_(bias)
    pair = with_plain_copy(model)
    # The blocks are not the point, and take long to trace.
    with torch.compiler.set_stance("force_eager" if DEVICE == "cpu" else "default"):
        assert_same_step(*pair, **batch())
    assert "linear_cross_entropy" in applied(model)


class Gpt(nn.Module):
    """Written by hand, with the loss left to the loop."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.out = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(2))
        self.to(DEVICE)

    def forward(self, ids):
        x = self.table(ids)
        for block in self.blocks:
            x = x + block(x)
        return self.out(x)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.view_as(x))
    backward = staticmethod(lambda _, grad: -grad)


def usual(logits, labels, **settings):
    return cross_entropy(logits.flatten(0, 1), labels.flatten(), **settings)


def banning(logits, labels):
    earlier = logits * 2
    logits[..., 0] = -1e4
    return usual(logits, labels) + usual(earlier, labels)


def hooked(logits, labels):
    logits.register_hook(lambda grad: 3 * grad)
    return usual(logits, labels)


FUSED = {
    "shifted": lambda logits, labels: usual(logits[:, :-1, :].contiguous().float(), labels[:, 1:]),
    "transposed": lambda logits, labels: cross_entropy(logits.transpose(1, 2), labels, reduction="sum"),
    "ignoring": lambda logits, labels: usual(logits / 0.7, labels, ignore_index=int(labels[0, 0])),
    "capped": lambda logits, labels: usual(3 * (logits * 0.5).tanh(), labels),
    "answers only": lambda logits, labels: cross_entropy(logits[labels > 20], labels[labels > 20]),
    "last token": lambda logits, labels: cross_entropy(logits[:, -1], labels[:, -1]),
    "some banned": lambda logits, labels: usual(logits + (torch.arange(CLASSES, device=DEVICE) > 1).log(), labels),
    "read after": lambda logits, labels: usual(logits, labels) + logits.logsumexp(-1).square().mean(),
}
NOT_FUSED = {
    "smoothed": lambda logits, labels: usual(logits, labels, label_smoothing=0.1),
    "by row": lambda logits, labels: usual(logits, labels, reduction="none")[::2].sum(),
    "some classes": lambda logits, labels: usual(logits[..., 1:], labels - 1),
    "over rows": lambda logits, labels: cross_entropy(logits[0].T, torch.arange(CLASSES, device=DEVICE) % 5),
    "detached": lambda logits, labels: usual(logits.detach(), labels) * logits.mean(),
    "reversed": lambda logits, labels: usual(Reversed.apply(logits), labels),
    "written to": banning,
    "hooked": hooked,
}


@pytest.mark.parametrize("name", FUSED | NOT_FUSED)
def test_whatever_a_loop_does_with_the_logits(name):
    pair, ids = with_plain_copy(Gpt()), batch(2, 5)["input_ids"]
    with torch.compiler.set_stance("force_eager"):
        assert_same_step(*pair, lambda each: (FUSED | NOT_FUSED)[name](each(ids), ids))
    assert ("linear_cross_entropy" in applied(pair[0])) == (name in FUSED)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_batch_with_no_label_leaves_the_weights_finite(reduction):
    """Truncation can cut off a whole answer. Trainer then divides the sum by a count of zero."""
    pair, ids, found = with_plain_copy(Gpt()), batch()["input_ids"], []
    for each in pair:
        with torch.compiler.set_stance("force_eager"):
            loss = usual(each(ids), torch.full_like(ids, -100), reduction=reduction) / ids.new_tensor(0)
        loss.backward()
        found.append([loss, *(weight.grad for weight in each.parameters())])
    torch.testing.assert_close(*found, equal_nan=True)
    assert "linear_cross_entropy" in applied(pair[0])


def test_a_layer_with_no_copy_is_compiled_beside_the_fused_loss():
    """ALBERT calls one layer many times."""
    model = build("albert", transformers.AutoModelForMaskedLM, embedding_size=8)
    assert_same_step(*with_plain_copy(model), **batch())
    assert {(each.target, each.op) for each in api.optimization_of(model).applied} >= {
        ("AlbertLayer", "torch.compile"),
        ("AlbertForMaskedLM", "linear_cross_entropy"),
    }
    assert reasons(model) == ""


def test_a_model_that_stays_eager_for_its_head_says_so():
    model, ids = nn.Sequential(nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES)).to(DEVICE), batch()["input_ids"]
    assert_same_step(*with_plain_copy(model), lambda each: usual(each(ids), ids))
    assert applied(model) == {"linear_cross_entropy"}
    assert "its head" in reasons(model)


def test_a_vision_language_model_makes_no_cache_in_training():
    sizes = SIZES | {"num_hidden_layers": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=4, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=transformers.LlamaConfig(**sizes))
    pair = with_plain_copy(transformers.LlavaForConditionalGeneration(config).to(DEVICE))
    assert_same_step(*(each.train() for each in pair), **batch())
    assert applied(pair[0]) >= LLAMA_OPS, reasons(pair[0])


def test_a_gradient_penalty_and_torch_func():
    def penalty(each):
        grads = torch.autograd.grad(usual(each(ids), ids), list(each.parameters()), create_graph=True)
        return sum(grad.square().sum() for grad in grads)

    def by_transform(each):
        loss_of = lambda weights: usual(torch.func.functional_call(each, weights, ids), ids)  # noqa: E731
        return torch.func.grad(loss_of)(dict(each.named_parameters()))

    pair, ids = with_plain_copy(Gpt()), batch()["input_ids"]
    with torch.compiler.set_stance("force_eager"):
        assert_same_step(*pair, penalty)
    torch.testing.assert_close(*map(by_transform, pair))


def test_a_trace_for_export_is_the_plain_models():
    (model, plain), ids = with_plain_copy(Gpt()), batch()["input_ids"]
    torch.testing.assert_close(torch.jit.trace(model.eval(), ids)(ids.flip(1)), plain(ids.flip(1)))


def test_a_weight_that_is_unfrozen_later_gets_its_gradient():
    pair, ids = with_plain_copy(Gpt(), "aot_eager" if DEVICE == "cpu" else BACKEND), batch()["input_ids"]
    for trains in (False, True):
        for each in pair:
            each.blocks.requires_grad_(trains)
        assert_same_step(*pair, lambda each: each(ids).sum())


def test_a_second_backward_pass_through_compiled_blocks():
    def twice(each):
        (loss := usual(each(ids), ids)).backward(retain_graph=True)
        return loss

    pair, ids = with_plain_copy(Gpt(), "aot_eager" if DEVICE == "cpu" else BACKEND), batch()["input_ids"]
    assert_same_step(*pair, twice)


def test_a_routers_auxiliary_loss_comes_from_compiled_blocks():
    pair = with_plain_copy(build("mixtral", num_key_value_heads=1, num_local_experts=4, router_aux_loss_coef=1.0))
    for wanted in (False, True):
        assert_same_step(*pair, **batch(), output_router_logits=wanted)
    assert "has a hook" not in reasons(pair[0])


def test_logits_that_are_read_after_the_step_are_those_from_before_it():
    (model, plain), ids = with_plain_copy(Gpt()), batch()["input_ids"]
    usual(logits := model(ids), ids).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    expected = plain(ids).detach().cpu()
    for read in (logits.detach().cpu().numpy(), logits.tolist(), pickle.loads(pickle.dumps(logits)).detach().cpu()):
        torch.testing.assert_close(torch.as_tensor(read), expected)


def doubling(graph, _):
    return lambda *args: [2 * each for each in graph(*args)]


def failing(graph, _):
    raise RuntimeError("out of order")


@pytest.mark.parametrize(("backend", "reason"), [("doubling", "differed from"), ("failing", "does not compile")])
def test_a_wrong_or_failing_compiler_leaves_the_models_own_code(backend, reason):
    pair, ids = with_plain_copy(Gpt(), f"{__file__}:{backend}"), batch()["input_ids"]
    assert_same_step(*pair, lambda each: usual(each(ids), ids))
    assert reason in reasons(pair[0])
    assert "torch.compile" not in applied(pair[0])


def test_wrong_kernels_leave_the_models_own_code(monkeypatch):
    right = blocks._dense
    monkeypatch.setattr(blocks, "_dense", lambda first, *rest: right(first * 1.01, *rest))
    pair = with_plain_copy(build())
    # At sizes that another test has used, the right kernels would run from their tapes.
    assert_same_step(*pair, **batch(length=13))
    assert applied(pair[0]) == {"torch.compile"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_adamw_follows_torchs(monkeypatch, dtype):
    monkeypatch.setattr(optimizer, "FROM_ELEMENTS", 1)
    model = Gpt()
    model.large = nn.Parameter(torch.randn(5000, device=DEVICE))
    pair = with_plain_copy(model.to(dtype))
    model(batch()["input_ids"])
    states = []
    for each in pair:
        adamw = torch.optim.AdamW(each.parameters(), lr=0.1, betas=(0.8, 0.99), weight_decay=0.3, fused=True)
        torch.manual_seed(0)
        for step in range(3):
            # A weight that gets no gradient in one step falls behind in its count.
            for index, weight in enumerate(each.parameters()):
                weight.grad = None if (index, step) == (2, 1) else torch.randn_like(weight)
            adamw.step()
        states.append((each.state_dict(), adamw.state_dict()["state"]))
    torch.testing.assert_close(*states, **({} if dtype == torch.float32 else {"rtol": 0.03, "atol": 0.03}))
    assert "adamw" in applied(model)


def test_undo_and_dropping_leave_nothing_behind(capsys):
    model, ids = Gpt(), batch()["input_ids"]
    names = [set(vars(each)) for each in model.modules()]
    for _ in range(2):
        usual(api.optimize(model, backend=BACKEND, fuse_from=1)(ids), ids).backward()
    assert "mfu-runner: Gpt uses linear_cross_entropy." in capsys.readouterr().err
    api.optimization_of(model).undo()
    assert [set(vars(each)) for each in model.modules()] == names
    assert api.optimization_of(model) is None
    assert type(model(ids)) is torch.Tensor
    usual(api.optimize(model, backend=BACKEND, fuse_from=1)(ids), ids).backward()
    UNDO.defer("its ops", api.optimization_of(model)._process.unwind)
    weight = weakref.ref(model.out.weight)
    del model
    gc.collect()
    assert weight() is None


def test_measure_optimizes_a_loop_and_counts_it_as_before(tmp_path):
    model, tokens = gpt.Gpt().to(DEVICE), gpt.get_batch(4, DEVICE, 0)
    sgd, settings = torch.optim.SGD(model.parameters()), ["custom_ops=fused", "custom_ops.fuse_from=1"]
    with torch.compiler.set_stance("force_eager"), api.measure(tmp_path / "run", settings) as result:
        for _ in range(5):
            model(tokens).backward()
            sgd.step()
    (case,) = result["cases"]
    assert "linear_cross_entropy" in [swap["op"] for swap in case["swaps"]]
    assert case["not_swapped"] == []
    assert case["flops"]["model"] == gpt.flops(4)
    assert api.optimization_of(model) is None


def test_bad_arguments():
    for model, settings, message in [(len, {}, "torch.nn.Module"), (Gpt(), {"backend": "inducter"}, "inductor")]:
        with pytest.raises(InputError, match=message):
            api.optimize(model, **settings)
    with pytest.raises(InputError, match="only custom_ops=fused"), api.measure("unused", ["custom_ops=liger"]):
        pass


def on_ranks(rank, ranks, store):
    dist.init_process_group("gloo" if DEVICE == "cpu" else "nccl", f"file://{store}", rank=rank, world_size=ranks)
    inputs, ids = batch(1, 3 + rank), batch(1, 3 + rank)["input_ids"]
    pair = with_plain_copy(build())
    assert_same_step(*(nn.parallel.DistributedDataParallel(each) for each in pair), **inputs)
    assert applied(pair[0]) >= LLAMA_OPS
    model, plain = with_plain_copy(build())
    for each in (model, plain):
        for unit in (*each.model.layers, each):
            fully_shard(unit)
    assert_same_step(model, plain, **inputs)
    assert applied(model) >= LLAMA_OPS
    # Qwen3-VL writes to a layer's result. If that were a view, the write would drop FSDP2's hook.
    for each in (model, plain):
        each.model.layers[0].register_forward_hook(lambda *call: call[2].mul_(2))
    assert_same_step(model, plain, **inputs)
    # Here the head's weight is freed before the loss is taken, and the logits are all that the root returns.
    model, plain = Gpt(), Gpt()
    for each in (model, plain):
        for unit in (*each.blocks, each.out, each):
            fully_shard(unit)
    UNDO.defer("it", api.optimization_of(api.optimize(model, backend=BACKEND, fuse_from=1, quiet=True)).undo)
    for _ in range(2):
        assert_same_step(model, plain, lambda each: usual(each(ids), ids))
    assert applied(model) == {"linear_cross_entropy", "torch.compile"}


def test_ddp_and_fsdp2(tmp_path):
    """One rank has the same hooks, and frees the same weights. RANKS=2 in the environment adds the collectives."""
    if (ranks := int(os.environ.get("RANKS", 1))) > 1:
        torch.multiprocessing.spawn(on_ranks, (ranks, tmp_path / "store"), nprocs=ranks)
        return
    try:
        on_ranks(0, 1, tmp_path / "store")
    finally:
        dist.destroy_process_group()
