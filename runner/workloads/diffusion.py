"""Diffusion transformers for the presets `dit` and `video_dit`. They need no library but torch.

The sizes are those of DiT-XL/2 (Peebles and Xie, 2023) and of Wan 2.1's 1.3B model. A step predicts the noise in
latents, so no autoencoder or text encoder runs.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.errors import InputError, require_range

PATCH, FREQUENCIES, TIMESTEPS, CLASSES = 2, 256, 1000, 1000

Workload = tuple[nn.Module, dict[str, Tensor]]


def _mlp(width: int, inner: int, out: int, activation: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(width, inner), activation, nn.Linear(inner, out))


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def _angles(positions: Tensor, count: int) -> Tensor:
    return positions.float()[:, None] * torch.pow(10_000, -torch.arange(count, device=positions.device) / count)


def _sinusoids(positions: Tensor, width: int) -> Tensor:
    angles = _angles(positions, width // 2)
    return torch.cat([angles.cos(), angles.sin()], -1)


def _patches(latents: Tensor) -> Tensor:
    """(batch, channels, frames, height, width) to a row for each patch of each frame."""
    split: Tensor = latents.unflatten(-1, (-1, PATCH)).unflatten(-3, (-1, PATCH))
    return split.permute(0, 2, 3, 5, 1, 4, 6).flatten(4).flatten(1, 3)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, *, norms: bool) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.query_norm, self.key_norm = (nn.RMSNorm(width, 1e-6) if norms else nn.Identity() for _ in range(2))

    def forward(self, x: Tensor, source: Tensor, rotation: tuple[Tensor, Tensor] | None = None) -> Tensor:
        projected = (self.query_norm(self.query(x)), self.key_norm(self.key(source)), self.value(source))
        query, key, value = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in projected)
        if rotation:
            query, key = _rotated(query, *rotation), _rotated(key, *rotation)
        result: Tensor = self.out(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return result


class DitBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.modulation, self.attention = nn.Linear(width, 6 * width), Attention(width, heads, norms=False)
        self.mlp = _mlp(width, 4 * width, width, nn.GELU("tanh"))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition).chunk(6, -1)
        normed = _modulated(x, shift, scale)
        x = x + gate * self.attention(normed, normed)
        result: Tensor = x + mlp_gate * self.mlp(_modulated(x, mlp_shift, mlp_scale))
        return result


class Dit(nn.Module):
    """It also predicts a variance for each channel, as DiT does. The loss leaves that out."""

    def __init__(self, layers: int, width: int, heads: int, channels: int) -> None:
        super().__init__()
        self.embed, self.labels = nn.Linear(channels * PATCH**2, width), nn.Embedding(CLASSES + 1, width)
        self.time = _mlp(FREQUENCIES, width, width, nn.SiLU())
        self.blocks = nn.ModuleList(DitBlock(width, heads) for _ in range(layers))
        self.modulation, self.out = nn.Linear(width, 2 * width), nn.Linear(width, 2 * channels * PATCH**2)

    def forward(self, latents: Tensor, timesteps: Tensor, classes: Tensor, noise: Tensor) -> dict[str, Tensor]:
        x = self.embed(_patches(latents))
        x = x + _sinusoids(torch.arange(x.shape[1], device=x.device), x.shape[2]).to(x.dtype)
        time = self.time(_sinusoids(timesteps, FREQUENCIES).to(latents.dtype))
        condition = functional.silu(time + self.labels(classes))[:, None]
        for block in self.blocks:
            x = block(x, condition)
        predicted, _ = self.out(_modulated(x, *self.modulation(condition).chunk(2, -1))).chunk(2, -1)
        return {"loss": functional.mse_loss(predicted.float(), _patches(noise).float())}


class VideoBlock(nn.Module):
    def __init__(self, width: int, inner: int, heads: int) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.randn(6 * width) / math.sqrt(width))
        self.attention, self.cross_attention = (Attention(width, heads, norms=True) for _ in range(2))
        self.norm, self.mlp = nn.LayerNorm(width, 1e-6), _mlp(width, inner, width, nn.GELU("tanh"))

    def forward(self, x: Tensor, modulation: Tensor, text: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = (self.modulation + modulation).chunk(6, -1)
        normed = _modulated(x, shift, scale)
        x = x + gate * self.attention(normed, normed, rotation)
        x = x + self.cross_attention(self.norm(x), text)
        result: Tensor = x + mlp_gate * self.mlp(_modulated(x, mlp_shift, mlp_scale))
        return result


class VideoDit(nn.Module):
    """Full attention over time and space with RoPE along all three, and cross-attention to a text."""

    def __init__(self, layers: int, width: int, inner: int, heads: int, channels: int, text_width: int) -> None:
        super().__init__()
        self.head_width, self.embed = width // heads, nn.Linear(channels * PATCH**2, width)
        self.time, self.text = (
            _mlp(FREQUENCIES, width, width, nn.SiLU()),
            _mlp(text_width, width, width, nn.GELU("tanh")),
        )
        self.modulation = nn.Linear(width, 6 * width)
        self.blocks = nn.ModuleList(VideoBlock(width, inner, heads) for _ in range(layers))
        self.last_modulation = nn.Parameter(torch.randn(2, 1, 1, width) / math.sqrt(width))
        self.out = nn.Linear(width, channels * PATCH**2)

    def forward(self, latents: Tensor, timesteps: Tensor, text: Tensor, noise: Tensor) -> dict[str, Tensor]:
        x, text = self.embed(_patches(latents)), self.text(text)
        time = self.time(_sinusoids(timesteps, FREQUENCIES).to(latents.dtype))[:, None]
        modulation, rotation = self.modulation(functional.silu(time)), self._rotation(latents)
        for block in self.blocks:
            x = block(x, modulation, text, rotation)
        predicted = self.out(_modulated(x, *(self.last_modulation + time)))
        return {"loss": functional.mse_loss(predicted.float(), _patches(noise).float())}

    def _rotation(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        frames, height, width = latents.shape[2:]
        axes = (torch.arange(size, device=latents.device) for size in (frames, height // PATCH, width // PATCH))
        spatial = self.head_width // 6
        pairs = zip(
            torch.meshgrid(*axes, indexing="ij"), (self.head_width // 2 - 2 * spatial, spatial, spatial), strict=True
        )
        angles = torch.cat([_angles(positions.flatten(), count) for positions, count in pairs], -1)
        return angles.cos(), angles.sin()


def dit(device: str, dtype: torch.dtype, batch: int, size: int, layers: int, width: int, heads: int) -> Workload:
    """`size` is that of the latents: an eighth of the image's."""
    _require_sizes(width, heads, batch=batch, layers=layers, patched={"size": size})
    with torch.device(device):
        inputs = _noised(dtype, batch, 4, 1, size, size) | {"classes": torch.randint(CLASSES, (batch,))}
        return Dit(layers, width, heads, channels=4).to(dtype), inputs


def video_dit(
    device: str,
    dtype: torch.dtype,
    batch: int,
    frames: int,
    rows: int,
    columns: int,
    text_tokens: int,
    text_width: int,
    layers: int,
    width: int,
    inner: int,
    heads: int,
) -> Workload:
    """`frames`, `rows` and `columns` are those of the latents."""
    counts = {"frames": frames, "text_tokens": text_tokens, "text_width": text_width, "inner": inner}
    _require_sizes(width, heads, batch=batch, layers=layers, patched={"rows": rows, "columns": columns}, **counts)
    with torch.device(device):
        text = torch.randn(batch, text_tokens, text_width, dtype=dtype)
        inputs = _noised(dtype, batch, 16, frames, rows, columns) | {"text": text}
        return VideoDit(layers, width, inner, heads, 16, text_width).to(dtype), inputs


def _noised(dtype: torch.dtype, *shape: int) -> dict[str, Tensor]:
    latents, noise = (torch.randn(shape, dtype=dtype) for _ in range(2))
    return {"latents": latents, "timesteps": torch.randint(TIMESTEPS, shape[:1]), "noise": noise}


def _require_sizes(width: int, heads: int, patched: dict[str, int], **counts: Any) -> None:
    for name, size in {"width": width, "heads": heads, **patched, **counts}.items():
        if type(size) is not int:
            raise InputError(f"workload.arguments.{name} must be a whole number, not {size!r}.")
        require_range(f"workload.arguments.{name}", size, 1, 2**10 if name == "layers" else 2**20)
    for name in (name for name, size in patched.items() if size % PATCH):
        raise InputError(f"workload.arguments.{name} must be a multiple of the patch size, {PATCH}.")
    if width % (2 * heads):
        raise InputError(f"workload.arguments.width must give each of the {heads} heads an even width.")
