"""The rows of three published training tables, each as the workload and the job that come nearest to it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy.optimize import least_squares

from runner.dtypes import DType
from runner.layout import Layout
from runner.predict.chip import nearest_fit
from runner.predict.job import Job
from runner.predict.step import Predictor
from runner.results.presets import Figure, Preset
from runner.workloads.hf.recipe import HfRecipe
from runner.workloads.hf.settings import HfModel
from runner.workloads.recipe import BuildOptions
from tests.benchmarks.measurements import preset
from tests.benchmarks.published_kernels import rows_of

LEANING = 0.1
MIXED = DType("mixed_bf16", master_weights=True)


@dataclass
class Row:
    name: str
    model: str
    """Rows of one model are fitted to or judged together."""
    chip: Preset
    workload: HfModel
    dtype: DType
    job: Job
    tokens_per_second: float
    """Of one chip."""
    transform: Callable | None = None
    lacks: str = ""
    """A feature of the row that mfu-runner has no setting for."""

    @property
    def tokens(self):
        """Of one chip in one step."""
        layout = self.job.layout
        return self.job.batch * self.job.accumulation * self.workload.seq / layout.sequence_parts / layout.pipeline

    @property
    def seconds(self):
        return self.tokens / self.tokens_per_second

    def predict(self):
        def transform(instance, undo):
            if self.dtype.math == "fp8":
                from runner.optimize.fp8 import quantise

                quantise(instance.module, undo)
            if self.transform:
                self.transform(instance, undo)

        with Predictor(HfRecipe(self.workload, BuildOptions(self.dtype)), self.chip, transform) as predictor:
            return predictor.predict(self.job)


def factors_for(splits, seconds):
    """A factor for each kind of time, so that the predicted splits add up to the true seconds. They lean towards 1."""
    kinds = sorted({kind for split in splits for kind in split})
    shares = np.array([[split.get(kind, 0) for kind in kinds] for split in splits]) / np.array(seconds)[:, None]
    found = least_squares(
        lambda logs: np.concatenate([np.log(shares @ np.exp(logs)), LEANING * logs]),
        np.zeros(len(kinds)),
        loss="soft_l1",
        f_scale=0.05,
    )
    return dict(zip(kinds, np.exp(found.x).tolist(), strict=True))


def halves(rows):
    """Alternate models, in the table's order, so that no judged row has its model in the fit."""
    models = list(dict.fromkeys(row.model for row in rows))
    return [models.index(row.model) % 2 for row in rows]


def with_flash_attention(chip):
    return replace(chip, fit=replace(nearest_fit(chip), attention=["flash", "efficient"]))


def llama(seq, layers, hidden, mlp, heads, kv_heads, vocab, tied=False, **settings):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "vocab_size": vocab}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "tie_word_embeddings": tied}
    return HfModel(
        model_type="llama", seq=seq, config=sizes | {"max_position_embeddings": seq}, clip_norm=1, **settings
    )


class FusedLoss(torch.autograd.Function):
    """Moves what flash-attn's cross-entropy does: it reads the logits, and later reads and overwrites them."""

    @staticmethod
    def forward(context, logits):
        context.save_for_backward(logits)
        return logits.sum(-1).sum()

    @staticmethod
    def backward(context, grad):
        return context.saved_tensors[0] * 2


def fuse_loss(instance, undo):
    instance.module.loss_function = lambda logits, *_, **__: FusedLoss.apply(logits)


def llm_foundry():
    """MPT has the shape of GPT-BigCode with full heads, which transformers runs with fused attention."""
    shapes = {row["Model"]: row for row in rows_of("throughput/llm_foundry_mpt_shapes.csv")}
    chips = {"h100_80gb": "h100_sxm", "a100_80gb": "a100", "a100_40gb": "a100_40gb"}
    for row in rows_of("throughput/llm_foundry_mpt.csv"):
        shape, seq, ranks = shapes[row["Model"]], int(row["SeqLen (T)"]), int(row["# GPUs"])
        config = {"n_embd": "d_model", "n_head": "n_heads", "n_layer": "n_layers", "vocab_size": "vocab_size"}
        config = {ours: int(shape[theirs]) for ours, theirs in config.items()}
        config |= {
            "n_positions": seq,
            "activation_function": "gelu",
            "attn_pdrop": 0,
            "resid_pdrop": 0,
            "embd_pdrop": 0,
        }
        checkpointing = row["Activation Checkpointing"] == "True"
        is_fp8 = row["Precision"] == "amp_fp8"
        # Transformer Engine fuses its casts to fp8, as only a compiler does for torchao's.
        job = Job(Layout(ranks), compiled=is_fp8, reshard=row["Sharding Strategy"] == "FULL_SHARD")
        yield Row(
            f"{row['Model']} x {seq} on {ranks} {row['GPU']}",
            row["Model"],
            with_flash_attention(preset(chips[row["GPU"]])),
            HfModel(
                model_type="gpt_bigcode",
                seq=seq,
                config=config | {"multi_query": False},
                checkpointing=checkpointing,
                clip_norm=1,
            ),
            replace(MIXED, name="fp8", math="fp8") if is_fp8 else MIXED,
            replace(job, batch=int(row["MicroBatchSize"]), accumulation=int(row["GradAccum"])),
            float(row["Throughput (T/s/GPU)"]),
            fuse_loss,
        )


LLAMA3 = {"8b": (32, 4096, 14336, 32, 8), "70b": (80, 8192, 28672, 64, 8), "405b": (126, 16384, 53248, 128, 8)}


def torchtitan():
    source = "torchtitan's notes on its benchmarks"
    capped = replace(preset("h100_sxm"), name="H100 at 500 W", bandwidth=Figure(2.4e12, source))
    # Taking 100 W for an idle card, 500 W leave work two thirds of the power that 700 W do.
    fit = nearest_fit(capped)
    power = {"power knee": fit.coefficients["power knee"] / 1.5, "power slope": fit.coefficients["power slope"] * 1.5}
    capped.fit = replace(fit, coefficients=fit.coefficients | power)
    for row in rows_of("throughput/torchtitan_llama3.csv"):
        size, batch = row["model"].rpartition("-")[2], int(row["local_batch"])
        ranks, tensor, pipeline, context = (int(row[key]) for key in ("gpus", "tp", "pp", "cp"))
        layout = Layout(ranks, context=context, tensor=tensor, pipeline=pipeline)
        job = Job(layout, compiled=row["compile"] == "1", virtual_stages=2 if "interleaved" in row["extra"] else 1)
        checkpointing = True if row["ac"] == "full" else "selective"
        yield Row(
            f"{size} x {row['seq']} on {ranks}, TP {tensor}, CP {context} {row['fp8']} {row['extra']}".strip(),
            f"{size} {row['source']}",
            with_flash_attention(preset("h200") if row["gpu"] == "H200" else capped),
            llama(int(row["seq"]), *LLAMA3[size], 128256, checkpointing=checkpointing),
            replace(MIXED, name="fp8", math="fp8") if row["fp8"] else MIXED,
            replace(job, batch=1, accumulation=batch) if pipeline > 1 else replace(job, batch=batch, accumulation=1),
            float(row["tokens_per_s_per_gpu"]),
            lacks="rowwise scales" if row["fp8"] == "rowwise" else "async TP" * ("asyncTP" in row["extra"]),
        )


# From examples/mcore/*/pretrain_*.sh of Ascend/MindSpeed-LLM at 1ea3922: every Mcore row of a dense model of Llama's
# design with full attention, whose script has the row's length and no more chips than the row.
# Layers, hidden, MLP, heads, KV heads, vocabulary, tied; TP, PP, CP, chunks a stage, micro-batch, global batch.
MINDSPEED = {
    "CodeLlama 34B 4K": ((48, 8192, 22016, 64, 8, 32000), (8, 2, 1, 1, 2, 1024)),
    "InternLM2 20B 4K": ((48, 6144, 16384, 48, 8, 92544), (4, 2, 1, 1, 2, 256)),
    "LLaMA2 7B 4K": ((32, 4096, 11008, 32, 32, 32000), (1, 2, 1, 1, 1, 256)),
    "LLaMA2 13B 4K": ((40, 5120, 13824, 40, 40, 32000), (8, 1, 1, 1, 4, 512)),
    "LLaMA2 34B 4K": ((48, 8192, 22016, 64, 8, 32000), (8, 2, 1, 1, 2, 1024)),
    "LLaMA2 70B 4K": ((80, 8192, 28672, 64, 8, 32000), (8, 4, 1, 4, 1, 1024)),
    "LLaMA3 8B 8K": ((32, 4096, 14336, 32, 8, 128256), (8, 1, 1, 1, 2, 64)),
    "LLaMA3 70B 8K": ((80, 8192, 28672, 64, 8, 128256), (8, 4, 1, 1, 1, 512)),
    "LLaMA3.1 8B 8K": ((32, 4096, 14336, 32, 8, 128256), (8, 1, 1, 1, 2, 64)),
    "LLaMA3.1 8B 128K": ((32, 4096, 14336, 32, 8, 128256), (8, 1, 4, 1, 1, 32)),
    "LLaMA3.1 70B 8K": ((80, 8192, 28672, 64, 8, 128256), (8, 4, 1, 1, 1, 512)),
    "LLaMA3.2 1B 8K": ((16, 2048, 8192, 32, 8, 128256, True), (1, 1, 1, 1, 2, 64)),
    "LLaMA3.2 3B 8K": ((28, 3072, 8192, 24, 8, 128256, True), (1, 2, 1, 1, 2, 64)),
    "MiniCPM 2B 4K": ((40, 2304, 5760, 36, 36, 122753, True), (1, 1, 1, 1, 2, 32)),
    "Qwen1.5 0.5B 8K": ((24, 1024, 2816, 16, 16, 151936, True), (1, 1, 1, 1, 1, 64)),
    "Qwen1.5 1.8B 8K": ((24, 2048, 5504, 16, 16, 151936), (1, 1, 1, 1, 1, 64)),
    "Qwen1.5 4B 8K": ((40, 2560, 6912, 20, 20, 151936), (1, 2, 1, 1, 1, 64)),
    "Qwen1.5 7B 8K": ((32, 4096, 11008, 32, 32, 151936), (8, 1, 1, 1, 2, 64)),
    "Qwen1.5 14B 8K": ((40, 5120, 13696, 40, 40, 152064), (4, 1, 1, 1, 1, 64)),
    "Qwen1.5 32B 8K": ((64, 5120, 27392, 40, 8, 152064), (8, 4, 1, 1, 1, 64)),
    "Qwen1.5 72B 8K": ((80, 8192, 24576, 64, 64, 152064), (8, 8, 1, 5, 1, 64)),
    "Qwen1.5 110B 8K": ((80, 8192, 49152, 64, 8, 152064), (8, 8, 1, 1, 1, 64)),
    "Qwen2 0.5B 4K": ((24, 896, 4864, 14, 2, 151936, True), (1, 1, 1, 1, 2, 128)),
    "Qwen2 0.5B 32K": ((24, 896, 4864, 14, 2, 151936, True), (1, 1, 2, 1, 1, 16)),
    "Qwen2 1.5B 4K": ((28, 1536, 8960, 12, 2, 151936, True), (1, 1, 1, 1, 2, 64)),
    "Qwen2 1.5B 32K": ((28, 1536, 8960, 12, 2, 151936, True), (1, 1, 4, 1, 1, 64)),
    "Qwen2 7B 4K": ((28, 3584, 18944, 28, 4, 152064), (1, 2, 1, 1, 1, 256)),
    "Qwen2 7B 32K": ((28, 3584, 18944, 28, 4, 152064), (4, 2, 1, 1, 1, 64)),
    "Qwen2 72B 4K": ((80, 8192, 29568, 64, 8, 152064), (8, 4, 1, 10, 1, 64)),
    "Qwen2.5 3B 32K": ((36, 2048, 11008, 16, 2, 151936, True), (1, 2, 4, 1, 4, 16)),
    "Qwen2.5 7B 32K": ((28, 3584, 18944, 28, 4, 152064), (4, 2, 1, 1, 1, 16)),
    "Qwen2.5 14B 32K": ((48, 5120, 13824, 40, 8, 152064), (8, 2, 1, 1, 1, 64)),
}


def keep_loss(instance, undo):
    """Megatron's loss is not fused. Ours leaves alone a loss function that it does not know."""
    instance.module.loss_function = partial(instance.module.loss_function)


def mindspeed():
    """Megatron keeps whole weights between steps, and MindSpeed fuses the norms, the rotation and SwiGLU."""
    for row in rows_of("throughput/mindspeed_llm_atlas900a2.csv"):
        if (name := f"{row['model']} {row['size']} {row['seq']}") in MINDSPEED:
            shape, (tensor, pipeline, context, chunks, batch, total) = MINDSPEED[name]
            ranks = 8 * int(row["cluster_hosts_x_chips"].split("x")[0])
            layout = Layout(ranks, context=context, tensor=tensor, pipeline=pipeline)
            accumulation = total * tensor * pipeline * context // (ranks * batch)
            job = Job(layout, fused=True, reshard=False, virtual_stages=chunks, batch=batch, accumulation=accumulation)
            rate = float(row["tokens_per_s_per_chip"])
            workload = llama(1024 * int(row["seq"].removesuffix("K")), *shape)
            yield Row(name, str(shape[:2]), preset("910b2"), workload, MIXED, job, rate, keep_loss)
