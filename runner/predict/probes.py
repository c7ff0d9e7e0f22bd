"""Small pieces of models at many sizes. Each operator that they call, forward and backward, is timed by itself."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from runner.dtypes import TORCH_NAMES
from runner.torch_private import tensors

Probe = Callable[[], object]

FEWEST_FLOPS = 2**22
ATTENTION_KERNELS = {"cuda": (None, None, None, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)}


@dataclass
class Probes:
    """Draws sizes at random, the same every time, up to what the device does in a short while."""

    device: str
    dtype: torch.dtype
    most_flops: float
    most_elements: int
    other_formats: dict[str, float]
    """The most FLOPs in each."""
    draws: random.Random = field(default_factory=lambda: random.Random(0))

    def __post_init__(self) -> None:
        generator = torch.Generator(self.device).manual_seed(0)
        self._randn = partial(torch.randn, device=self.device, generator=generator)
        self._randint = partial(torch.randint, device=self.device, generator=generator)

    def round(self, number: int) -> Iterator[Probe]:
        """A few of every family. Nothing is allocated before a probe is called."""
        yield from [self.linear] * 4
        yield from (self.batched, self.convolution, *[self.rows] * 4, self.lookup, self.optimizer)
        yield from [self.experts] * hasattr(F, "grouped_mm")
        yield partial(self.linear, misaligned=True)
        if names := list(self.other_formats):
            yield partial(self.other_format, names[number % len(names)])
        yield from (partial(self.attention, decoding=False), partial(self.attention, decoding=number % 2 == 1))

    def size(self, least: float, most: float, multiple: int = 1) -> int:
        drawn = math.exp(self.draws.uniform(math.log(least), math.log(max(least, most))))
        return max(1, round(drawn / multiple)) * multiple

    def tensor(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._randn(shape, dtype=dtype or self.dtype).requires_grad_()

    def differentiate(self, result: Tensor) -> None:
        result.backward(self._randn(result.shape, dtype=result.dtype))

    def matmul_sizes(self, share: float = 1.0) -> tuple[int, int, int]:
        while True:
            m, n, k = self.size(16, 65536, 16), self.size(128, 65536, 128), self.size(128, 16384, 128)
            if self.draws.random() < 0.15:
                m = self.size(1, 32)
            is_quick = 2 * m * n * k <= max(share * self.most_flops, FEWEST_FLOPS)
            if is_quick and max(m * n, n * k, m * k) <= max(0.5, 2 * share) * self.most_elements:
                return m, n, k

    def linear(self, *, misaligned: bool = False) -> None:
        m, n, k = self.matmul_sizes(0.3 if misaligned else 1)
        n += self.draws.choice((1, 2, 4)) * misaligned
        bias = self.tensor(n) if self.draws.random() < 0.3 else None
        self.differentiate(F.linear(self.tensor(m, k), self.tensor(n, k), bias))

    def other_format(self, name: str) -> None:
        m, n, k = self.matmul_sizes(min(1, self.other_formats[name] / self.most_flops))
        if name == "fp8":
            left, right = (self._randn(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
            scale = torch.ones((), device=self.device)
            tensors.scaled_mm(left, right.t(), scale, scale, out_dtype=torch.bfloat16)
        else:
            dtype = getattr(torch, TORCH_NAMES[name])
            self.differentiate(F.linear(self.tensor(m, k, dtype=dtype), self.tensor(n, k, dtype=dtype)))

    def batched(self) -> None:
        length, width = self.size(48, 1024, 8), self.draws.choice((32, 64, 128))
        dtype = self.draws.choice((self.dtype, torch.float32))
        batch = self.size(4, min(self.most_elements / 4, self.most_flops / 20 / width) / length**2)
        queries, keys = (self.tensor(batch, length, width, dtype=dtype) for _ in "qk")
        self.differentiate(torch.bmm(queries, keys.mT).softmax(-1))

    def experts(self) -> None:
        groups, n, k = self.size(8, 128, 8), self.size(512, 4096, 128), self.size(512, 2048, 128)
        groups = max(2, min(groups, 2 * self.most_elements // (n * k)))
        rows = groups * self.size(16, min(self.most_flops / (2 * n * k), self.most_elements / max(n, k)) / groups)
        offsets = self._randint(groups, (rows,)).bincount(minlength=groups).cumsum(0).int()
        self.differentiate(F.grouped_mm(self.tensor(rows, k), self.tensor(groups, n, k).mT, offs=offsets))

    def attention(self, *, decoding: bool) -> None:
        choose = self.draws.choice
        width, heads, keys = choose((64, 64, 128, 128, 80, 256)), choose((8, 16, 32)), self.size(128, 8192, 64)
        keys = min(keys, math.isqrt(int(self.most_flops / (10 * heads * width))))
        queries, kv_heads = 1 if decoding else keys, choose((heads, heads // 4))
        most = min(self.most_flops / (5 * heads * queries * keys * width), self.most_elements / (heads * keys * width))
        batch, kind = (
            self.size(1 if decoding else max(1, most / 16), most),
            choose(("causal", "causal", "causal", "full", "full", "mask")),
        )
        backend = choose(ATTENTION_KERNELS.get(torch.device(self.device).type, (None,)))
        kv_heads = heads if backend == SDPBackend.EFFICIENT_ATTENTION or kind == "mask" else kv_heads
        has_mask = kind == "mask" and backend != SDPBackend.FLASH_ATTENTION
        attend = partial(
            F.scaled_dot_product_attention,
            self.tensor(batch, queries, heads, width).transpose(1, 2),
            self.tensor(batch, keys, kv_heads, width).transpose(1, 2),
            self.tensor(batch, keys, kv_heads, width).transpose(1, 2),
            attn_mask=self._randn(1, 1, queries, keys) > -1 if has_mask else None,
            dropout_p=0.0 if decoding else choose((0.0, 0.0, 0.0, 0.0, 0.1)),
            is_causal=kind == "causal" and not decoding,
            enable_gqa=kv_heads != heads,
        )
        with torch.set_grad_enabled(not decoding):
            result = sdpa_kernel(backend)(attend)() if backend else attend()
        if not decoding:
            self.differentiate(result)

    def convolution(self) -> None:
        choose = self.draws.choice
        side, taps, stride = choose((7, 14, 28, 56)), choose((1, 3, 3)), choose((1, 1, 2))
        channels, out_channels = (self.size(1792 / side, 7168 / side, 32) for _ in "io")
        groups = 1
        if self.draws.random() < 0.25:
            groups, out_channels, taps = channels, channels, choose((3, 7))
        per_image = side * side * max(channels, out_channels)
        most = min(self.most_elements / 2 / per_image, self.most_flops / (8 * per_image * channels * taps * taps))
        layout = choose((torch.contiguous_format, torch.channels_last))
        image = self.tensor(self.size(max(1, most / 8), most), channels, side, side).contiguous(memory_format=layout)
        weight = self.tensor(out_channels, channels // groups, taps, taps)
        result = F.conv2d(image, weight, None, stride, taps // 2, 1, groups)
        scale, shift = self.tensor(out_channels), self.tensor(out_channels)
        result = F.batch_norm(result, None, None, scale, shift, training=True).relu()
        self.differentiate(F.max_pool2d(result, 3, 2, 1) if stride == 1 else result)

    def rows(self) -> None:
        """The operators between the matmuls of a transformer."""
        width = self.size(64, 8192, 64)
        count = self.size(1, self.most_elements / 2 / width) if self.draws.random() < 0.3 else None
        count = count or self.size(max(1, self.most_elements / 64 / width), self.most_elements / 2 / width)
        x, y, weight = self.tensor(count, width), self.tensor(count, width), self.tensor(width)

        def rms_norm() -> Tensor:
            wide = x.float()
            return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

        def rotary() -> Tensor:
            heads, angles = x.view(count, -1, 64).transpose(0, 1), y.detach()[:, :64].contiguous()
            return heads * angles + torch.cat((-heads[..., 32:], heads[..., :32]), -1) * angles

        pieces: list[Callable[[], Tensor]] = [
            rms_norm,
            rotary,
            lambda: F.layer_norm(x + y, (width,), weight, weight),
            lambda: F.dropout(F.gelu(x), 0.1) + F.silu(x) * y,
            lambda: F.rms_norm(x.t().contiguous().t().contiguous(), (width,), weight).tanh() * 0.5,
            lambda: torch.cat((x, y)).masked_fill(self._randn(2 * count, 1) > 2, 0) * weight.float(),
            lambda: (x.float() + weight).softmax(-1).to(x.dtype) + weight,
            lambda: torch.where(x > 0, x, y).clone().sigmoid().topk(8)[0],
        ]
        self.differentiate(self.draws.choice(pieces)())

    def lookup(self) -> None:
        """The two ends of a language model."""
        vocabulary, width = self.size(1024, 262144, 64), self.size(256, 4096, 128)
        count = self.size(max(1, self.most_elements / 16 / vocabulary), self.most_elements / vocabulary)
        logits = self.tensor(count, vocabulary, dtype=self.draws.choice((self.dtype, torch.float32)))
        self.differentiate(F.cross_entropy(logits, self._randint(vocabulary, (count,))))
        table = self.tensor(min(vocabulary, max(1, self.most_elements // width)), width)
        ids = self._randint(len(table), (self.size(64, min(32768, self.most_elements / 2 / width)),))
        self.differentiate(F.embedding(ids, table) + table[ids])

    def optimizer(self) -> None:
        dtype, count = self.draws.choice((self.dtype, torch.float32)), self.size(2, 32)
        elements = self.size(self.most_elements / 16, self.most_elements / 2) // count
        weights: list[Any] = [self.tensor(elements // 64 * 64 + 64, dtype=dtype) for _ in range(count)]
        for weight in weights:
            weight.grad = self._randn(weight.shape, dtype=dtype)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        torch.optim.AdamW(weights, fused=True).step()
