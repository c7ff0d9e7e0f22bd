"""Seeded inputs that suit a transformers model, whatever it reads: text, images, video or sound."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from runner.errors import InputError

USUAL_TOKENS = 512
USUAL_DECODER_TOKENS = 128
USUAL_SAMPLES = 16_000
USUAL_FRAMES = 1024
USUAL_IMAGE_SIZE = 224
SAMPLES_PER_LABEL = 1600
OTHER_MEDIA = re.compile(r"pixel_values|input_features|input_values|(vision|audio)_config")


@dataclass
class Inputs:
    kwargs: dict[str, Any]
    seq: int | None
    """None for an image, which has no length to choose."""
    tokens: int | None
    is_text_only: bool = False
    """The model also reads images, video or sound, and gets none."""


class InputMaker:
    def __init__(self, model: Any, batch: int, seq: int | None, device: str, seed: int) -> None:
        self.model, self.config = model, model.config
        self.batch, self.seq, self.device = batch, seq, device
        self.accepted = inspect.signature(model.forward).parameters
        # On the CPU, so that every device gets the same values.
        self.generator = torch.Generator().manual_seed(seed)

    def make(self, *, with_labels: bool, decoded: int | None = None, images: int = 0) -> Inputs:
        """`decoded` is how many tokens an encoder-decoder's decoder gets, where the usual number will not do."""
        makers: dict[str, Callable[[], Inputs]] = {
            "input_ids": self._text,
            "pixel_values": self._image,
            "input_features": self._spectrogram,
            "input_values": self._waveform,
        }
        main = self.model.main_input_name
        main = main if isinstance(main, str) else main[0]
        if main not in makers:
            raise InputError(f"{type(self.model).__name__} reads {main}, which we cannot make. Use workload=callable.")
        if hasattr(self.model, "get_image_features") and hasattr(self.model, "get_text_features"):
            # CLIP and its kin read an image and a text side by side.
            inputs = self._text()
            inputs.kwargs |= self._image().kwargs
        elif main == "pixel_values" and self.seq:
            raise InputError("An image model has no workload.seq. Set workload.config.image_size instead.")
        else:
            inputs = makers[main]()
            has_other_media = any(map(OTHER_MEDIA.search, (*self.accepted, *self.config.sub_configs)))
            inputs.is_text_only = main == "input_ids" and has_other_media
        if self.config.is_encoder_decoder and "decoder_input_ids" in self.accepted:
            is_text = main == "input_ids"
            length = inputs.seq if is_text and inputs.seq else min(USUAL_DECODER_TOKENS, self._most_positions())
            if decoded and decoded > self._most_positions() and self._has_position_table():
                raise InputError(f"The decoder has embeddings for {self._most_positions()} positions, not {decoded}.")
            length = decoded or length
            inputs.kwargs["decoder_input_ids"] = self._ids(length)
            inputs.tokens = (inputs.tokens or 0) + self.batch * length
        if with_labels and "labels" in self.accepted and (labels := self._labels(inputs)) is not None:
            inputs.kwargs["labels"] = labels
        if images:
            self._add_images(inputs, images)
        return inputs

    def _add_images(self, inputs: Inputs, count: int) -> None:
        """At the start of each sequence, where they take the place of text and have no labels."""
        each = getattr(self.config, "image_seq_length", None) or getattr(self.config, "mm_tokens_per_image", None)
        token = getattr(self.config, "image_token_id", None)
        # One that also takes the images' sizes cuts them into tiles in a way of its own.
        is_tiled = "image_grid_thw" in self.accepted or hasattr(self.config, "image_grid_pinpoints")
        if not (inputs.is_text_only and inputs.seq and each and token is not None) or is_tiled:
            raise InputError(
                f"workload.images needs a model that gives each image a fixed number of tokens, as LLaVA does. For "
                f"{type(self.model).__name__}, make the inputs with workload=callable."
            )
        if count * each >= inputs.seq:
            raise InputError(f"{count} images take {count * each} tokens. Set workload.seq above that.")
        inputs.kwargs["input_ids"][:, : count * each] = token
        if "labels" in inputs.kwargs:
            inputs.kwargs["labels"][:, : count * each] = -100
        inputs.kwargs["pixel_values"] = torch.cat([self._image().kwargs["pixel_values"] for _ in range(count)])
        inputs.is_text_only = False

    def _labels(self, inputs: Inputs) -> torch.Tensor | None:
        """None where the task's labels are not simple. The loss is then the sum of the outputs."""
        task = type(self.model).__name__
        ids: torch.Tensor | None = inputs.kwargs.get("decoder_input_ids", inputs.kwargs.get("input_ids"))
        if task.endswith("ForCTC"):
            return self._integers(1, self.config.vocab_size, self.batch, max(1, (inputs.seq or 0) // SAMPLES_PER_LABEL))
        if task.endswith("ForTokenClassification") and ids is not None:
            return self._integers(0, self.config.num_labels, *ids.shape)
        if task.endswith("Classification") and self.config.num_labels > 1:
            # Else transformers sets it in the first step, and the second recompiles.
            self.config.problem_type = "single_label_classification"
            return self._integers(0, self.config.num_labels, self.batch)
        is_language_model = task.endswith(("LM", "LMHeadModel", "ForConditionalGeneration", "EncoderDecoderModel"))
        return ids.clone() if is_language_model and ids is not None else None

    def _text(self) -> Inputs:
        most = self._most_positions()
        seq = self.seq or min(USUAL_TOKENS, most)
        if seq > most and self._has_position_table():
            raise InputError(f"workload.seq={seq} is past the {most} positions that this model has embeddings for.")
        return Inputs({"input_ids": self._ids(seq)}, seq, self.batch * seq)

    def _image(self) -> Inputs:
        config = getattr(self.config, "vision_config", None) or getattr(self.config, "encoder", self.config)
        size = getattr(config, "image_size", None) or USUAL_IMAGE_SIZE
        height, width = (size, size) if isinstance(size, int) else size[-2:]
        frames = getattr(config, "num_frames", None)
        shape = (self.batch, *([frames] if frames else []), getattr(config, "num_channels", 3), height, width)
        return Inputs({"pixel_values": self._floats(*shape)}, None, None)

    def _spectrogram(self) -> Inputs:
        config = self.config
        if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
            # Whisper's encoder takes exactly this many frames.
            frames = 2 * config.max_source_positions
            if self.seq not in (None, frames):
                raise InputError(f"This model reads exactly {frames} frames. Leave workload.seq out.")
            return Inputs({"input_features": self._floats(self.batch, config.num_mel_bins, frames)}, frames, None)
        names = ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins")
        owners = (config, getattr(config, "encoder_config", None))
        width = next((getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)), 80)
        frames = self.seq or USUAL_FRAMES
        return Inputs({"input_features": self._floats(self.batch, frames, width)}, frames, None)

    def _waveform(self) -> Inputs:
        if hasattr(self.config, "num_mel_bins") and hasattr(self.config, "time_stride"):
            # The audio spectrogram transformer gives this name to a spectrogram.
            shape = (self.batch, self.config.max_length, self.config.num_mel_bins)
            return Inputs({"input_values": self._floats(*shape)}, shape[1], None)
        samples = self.seq or USUAL_SAMPLES
        return Inputs({"input_values": self._floats(self.batch, samples)}, samples, None)

    def _most_positions(self) -> int:
        config = self.config.get_text_config(decoder=True)
        most = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
        if not most or most < 0:
            return 2**31
        # RoBERTa's positions start after the padding index.
        skipped = [table.padding_idx + 1 for table in self._position_tables() if table.padding_idx is not None]
        return int(most - max(skipped, default=0))

    def _position_tables(self) -> list[torch.nn.Embedding]:
        named = self.model.named_modules()
        is_table = ("position_embeddings", "position_embedding", "embed_positions", "wpe")
        return [table for name, table in named if name.endswith(is_table) and isinstance(table, torch.nn.Embedding)]

    def _has_position_table(self) -> bool:
        return any(table.num_embeddings >= self._most_positions() for table in self._position_tables())

    def _ids(self, length: int) -> torch.Tensor:
        config = self.config.get_text_config(decoder=True)
        ids = torch.randint(config.vocab_size, (self.batch, length), generator=self.generator, device="cpu")
        # A padding or image token would change what the model does with the position.
        names = ("pad_token_id", "image_token_id", "video_token_id", "audio_token_id")
        special = {getattr(owner, name, None) for owner in (config, self.config) for name in names} - {None}
        plain = next(token for token in range(len(special) + 1) if token not in special)
        ids[torch.isin(ids, torch.tensor(list(special), dtype=ids.dtype, device="cpu"))] = plain
        if self.config.is_encoder_decoder and isinstance(end := getattr(config, "eos_token_id", None), int):
            # BART's classifier reads the position of the one end token.
            ids[ids == end] = plain
            ids[:, -1] = min(end, config.vocab_size - 1)
        return ids.to(self.device)

    def _integers(self, low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self.generator, device="cpu").to(self.device)

    def _floats(self, *shape: int) -> torch.Tensor:
        if self.device == "meta":
            return torch.empty(shape, dtype=self.model.dtype, device="meta")
        return torch.randn(shape, generator=self.generator, device="cpu").to(self.device, self.model.dtype)
