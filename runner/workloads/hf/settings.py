"""Which transformers model to build, and at what size. Importing it does not import torch."""

from dataclasses import dataclass, field
from typing import Any

from runner.dtypes import short_name
from runner.errors import InputError, require_range
from runner.workloads.training import Training

MOST_TOKENS, MOST_NEW_TOKENS = 2**27, 2**17


@dataclass
class HfModel(Training):
    step: str = "train"
    model: str | None = None
    """A hub id, or a folder with config.json."""
    model_type: str | None = None
    """Instead of `model`: an architecture of transformers, such as llama, with its default config."""
    name: str | None = None
    """The case's name, where that of the model will not do."""
    config: dict[str, Any] = field(default_factory=dict)
    """Fields to change in the model's config, such as num_hidden_layers."""
    model_class: str | None = None
    """A class of transformers, such as BertForMaskedLM. By default the config's own, or its usual task's."""
    batch: int = 1
    seq: int | None = None
    """Tokens in a sequence, frames in a clip, or samples in a waveform. By default a usual length for the model."""
    images: int = 0
    """In each sequence of a vision-language model. Their tokens are part of `seq`."""
    new_tokens: int = 128
    """How many a generate step samples for each sequence, after a prompt of `seq`."""
    attention: str | None = None
    """transformers' attn_implementation: sdpa, eager, flex_attention, flash_attention_2 and so on."""
    lora: bool = False
    """Freeze the model, and train LoRA adapters on the linear layers of its blocks."""
    lora_rank: int = 16
    pretrained: bool = False
    """Load the real weights. Speed rarely depends on them."""
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        if not (self.model or self.model_type):
            raise InputError("workload=hf needs workload.model=<hub id, or folder with config.json>.")
        if self.model and self.model_type:
            raise InputError("workload.model cannot replace a preset's model_type. Use workload=hf workload.model=...")
        if self.pretrained and not self.model:
            raise InputError("workload.pretrained needs workload.model, which names the weights to load.")
        refuse_dtype(self.config)
        self.check_training(self.step)
        require_range("workload.lora_rank", self.lora_rank, 1, 4096)
        require_range("workload.images", self.images, 0, 1024)
        if self.images and self.step in ("decode", "prefill", "generate"):
            raise InputError(f"A {self.step} step takes no images. Set workload.images=0.")
        require_range("workload.batch", self.batch, 1, MOST_TOKENS)
        require_range("workload.seq", self.seq, 2 if self.step == "decode" else 1, MOST_TOKENS)
        require_range("workload.new_tokens", self.new_tokens, 2, MOST_NEW_TOKENS)
        require_range("workload.batch times workload.seq", self.batch * (self.seq or 1), 1, MOST_TOKENS)


def refuse_dtype(fields: dict[str, Any], path: str = "workload.config") -> None:
    for key, value in fields.items():
        if key in ("dtype", "torch_dtype"):
            raise InputError(f"{path}.{key} has no effect, as the run's dtype decides. Use dtype={short_name(value)}.")
        if isinstance(value, dict):
            refuse_dtype(value, f"{path}.{key}")
