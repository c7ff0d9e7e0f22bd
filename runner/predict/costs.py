"""The form of a chip's model. A kernel takes a floor, and the longer of its arithmetic and its memory traffic.

Each of the three is worked out from the sizes and the preset, and then scaled by one fitted factor for each of the
kernel's traits, such as its layout. A trait that no measurement had counts as 1. The functions take arrays, so that
the fit and a prediction share them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.errors import InputError
from runner.predict.kernels import ITEM_BYTES, Attention, Convolution, GroupedMatmul, Kernel, Matmul, MemoryBound

Array = Any
Coefficients = Mapping[str, float]

PARTS = ("floor", "math", "memory")
FLOOR_SECONDS = 2e-6
TILES = np.array([(128, 256), (256, 128), (128, 192), (192, 128), (128, 128), (64, 256), (256, 64), (64, 128),
                  (128, 64), (64, 64), (16, 128), (128, 16), (16, 64), (16, 16)])  # fmt: skip
SPLITS = np.array([1, 2, 4, 16, 64])
WIDEST_LOAD_BYTES = 512
ATTENTION_BLOCK = 128
MOST_DECODING_QUERIES = 16
BACKWARD_PASSES = 0.7
ROW_SECONDS = 5e-8
DECODING_KEY_SECONDS = 1e-9
SHAPES = {
    "tile feed": 50.0,  # A tile waits for its operands unless 1 / (1/rows + 1/columns) is well above this.
    "tile start": 100.0,  # What starting and storing a tile costs, in steps of k.
    "last wave": 0.7,  # The share of the idle cores of the last wave that is lost.
    "split cost": 2e-6,  # Seconds for adding up the parts of a split k.
    "overlap": 3.0,  # The norm that joins arithmetic and traffic: 1 is their sum, infinity the longer one.
    "block start": 150.0,  # What starting a block of queries costs, in keys.
    "last block": 0.5,  # The wait for the last blocks of attention, in blocks.
    "cache gain": 0.3,  # How much faster a kernel is whose operands fit the last-level cache.
    "cache reach": 0.5,  # The share of that cache at which half the gain is gone.
}


@dataclass(frozen=True)
class Hardware:
    name: str
    peaks: Mapping[str, float]
    bandwidth: float
    cores: float
    cache_bytes: float

    def peak(self, dtype: str) -> float:
        if dtype in self.peaks:
            return self.peaks[dtype]
        if dtype == "fp32" and "tf32" in self.peaks:  # Rotary angles are a matmul in fp32 in almost every model.
            return self.peaks["tf32"] / 2
        if dtype == "fp32":
            return min(self.peaks.values()) / 4
        raise InputError(f"The preset {self.name} has no peak for {dtype}. Choose one of {', '.join(self.peaks)}.")


@dataclass(frozen=True)
class Terms:
    """What the model needs to know of one kernel."""

    math: Callable[..., Array]
    """Gives the seconds of arithmetic from the shapes, the cores and `sizes`."""
    sizes: tuple[float, ...]
    bytes: float
    traits: tuple[list[str], list[str], list[str]]
    """For each of PARTS."""


def terms_of(kernel: Kernel, hardware: Hardware) -> Terms:
    match kernel:
        case Matmul():
            terms = _matmul(kernel, hardware, "matmul")
        case GroupedMatmul():
            terms = _matmul(kernel.as_batch, hardware, "grouped")
        case Attention():
            terms = _attention(kernel, hardware)
        case Convolution():
            terms = _convolution(kernel, hardware)
        case MemoryBound():
            terms = _memory_bound(kernel, hardware)
    for part, traits in zip(PARTS, terms.traits, strict=True):
        traits[:] = [part, *(f"{part} {trait}" for trait in traits)]
    return terms


def plain_parts(terms: Sequence[Terms], hardware: Hardware, coefficients: Coefficients) -> Array:
    """The seconds of PARTS before the traits' factors, a row for each kernel."""
    shapes, parts = {name: coefficients.get(name, usual) for name, usual in SHAPES.items()}, np.empty((len(terms), 3))
    for form in {each.math for each in terms}:
        rows = [row for row, each in enumerate(terms) if each.math is form]
        parts[rows, 1] = form(shapes, hardware.cores, *np.array([terms[row].sizes for row in rows], float).T)
    moved = np.array([each.bytes for each in terms])
    cached = 1 / (1 + (moved / (shapes["cache reach"] * hardware.cache_bytes)) ** 2)
    parts[:, 0], parts[:, 2] = FLOOR_SECONDS, moved / hardware.bandwidth / (1 + shapes["cache gain"] * cached)
    return parts


def joined(parts: Array, coefficients: Coefficients) -> Array:
    norm = coefficients.get("overlap", SHAPES["overlap"])
    return parts[..., 0] + (parts[..., 1] ** norm + parts[..., 2] ** norm) ** (1 / norm)


def _tiled(shapes: Coefficients, cores: float, *sizes: Array) -> Array:
    """The library picks the tile and the split of k that finish first."""
    batch, m, n, k, peak = (each[:, None, None] for each in sizes)
    rows, columns = TILES[:, :1], TILES[:, 1:]
    waves = batch * np.ceil(m / rows) * np.ceil(n / columns) * SPLITS / cores
    waves = np.maximum(1, waves + min(1, shapes["last wave"]) * (np.ceil(waves) - waves))
    starved = (1 + (shapes["tile feed"] * (1 / rows + 1 / columns)) ** 4) ** (1 / 4)
    tile = 2 * rows * columns * (k / SPLITS * starved + shapes["tile start"]) * cores / peak
    return (waves * tile + shapes["split cost"] * (SPLITS > 1)).min(axis=(1, 2))


def _blocked(shapes: Coefficients, cores: float, blocks: Array, keys: Array, longest: Array, each: Array) -> Array:
    """`each` is the whole chip's seconds for one block and one key."""
    work = blocks * (keys + shapes["block start"]) + shapes["last block"] * cores * longest
    return each * np.maximum(work, cores * longest)


def _given(shapes: Coefficients, cores: float, seconds: Array) -> Array:
    return seconds


def _alignment(product: Matmul, *rows: int) -> int:
    """In bytes, of the least aligned among rows of these lengths."""
    return math.gcd(WIDEST_LOAD_BYTES, *(math.ceil(row * ITEM_BYTES[product.dtype]) for row in rows if row > 1))


def _matmul(product: Matmul, hardware: Hardware, family: str) -> Terms:
    m, n, k, dtype = product.m, product.n, product.k, product.dtype
    shared = [family] + [f"{family} {dtype}"] * (dtype not in ("bf16", "fp16"))
    rows = (k if product.layout[0] == "n" else m, n if product.layout[1] == "n" else k)
    if dtype != "fp32":
        # Libraries fall back to old kernels unless every row is aligned to 16 bytes. Wider loads only read less well.
        least, loaded = _alignment(product, *rows, n), _alignment(product, *rows)
        shared += ["misaligned", f"misaligned {product.layout}", f"aligned to {least}"] * (least < 16)
        length = "short" if min(rows) < 512 else "long"
        shared += [
            f"{length} rows under {width}" for width in (128, WIDEST_LOAD_BYTES) if least >= 16 and loaded < width
        ]
    if m < 128:
        traffic = [f"{family} thin", f"{family} {_octave(m, 4)} rows"]
    else:
        traffic = [f"{family} tall", *[f"{family} mostly written"] * (m * n > (m + n) * k)]
    batched = [f"batched {dtype}"] * (product.batch > 1 and family == "matmul")
    traits = (shared + batched, [*shared, f"{family} {product.layout}"], shared + traffic + batched)
    sizes = (product.batch, product.m, product.n, product.k, hardware.peak(dtype))
    return Terms(_tiled, sizes, product.bytes, traits)


def _convolution(conv: Convolution, hardware: Hardware) -> Terms:
    """As the matmul that it implies. A depthwise one uses no matrix unit, and costs by its taps."""
    taps, pixels = math.prod(conv.filter_size), conv.batch * math.prod(conv.output_size)
    inputs, outputs = conv.in_channels // conv.groups, conv.out_channels // conv.groups
    form = "depthwise" if inputs == 1 else "stem" if inputs < 8 else "pointwise" if taps == 1 else "spatial"
    order = "channels last" if conv.channels_last else "channels first"
    shared = ["convolution", f"convolution {order}", f"{form} convolution", f"{form} {order} {conv.direction}"]
    shared += [f"{form} strided {conv.direction}"] * (2 * math.prod(conv.output_size) < math.prod(conv.input_size))
    if form == "depthwise":
        return Terms(_given, (0,), conv.bytes * max(1, taps / 9), (shared[:3], [], [*shared, f"{taps} taps {order}"]))
    m, n, k = {
        "forward": (pixels, outputs, inputs * taps),
        "input_grad": (pixels, inputs, outputs * taps),
        "weight_grad": (outputs, inputs * taps, pixels),
    }[conv.direction]
    sizes = (conv.groups, m, n, k, hardware.peak(conv.dtype))
    return Terms(_tiled, sizes, conv.bytes, (shared[:3], shared.copy(), shared))


def _attention(call: Attention, hardware: Hardware) -> Terms:
    kind = f"{call.kernel} {'backward' if call.backward else 'forward'}"
    if call.queries <= MOST_DECODING_QUERIES and not call.backward:
        shared = ["decoding", f"decoding {call.kernel}"]
        few = f"decoding {call.kernel} {_octave(min(4, call.batch * call.kv_heads / hardware.cores), 4)} heads a core"
        grouped = [f"decoding {call.kernel} grouped"] * (call.heads > call.kv_heads)
        # A kernel that does not split the keys among cores walks through them, however little it does with each.
        walk = (call.batch * call.heads, call.keys, call.keys, DECODING_KEY_SECONDS / hardware.cores)
        return Terms(_blocked, walk, call.bytes, (shared.copy(), shared.copy(), [*shared, few, *grouped]))
    # Kernels are built for a few head sizes, and pad the others.
    width = 32 * math.ceil(call.head_size / 32)
    flags = {"causal": call.causal, "masked": call.masked, "dropout": call.dropout, "fp32": call.dtype == "fp32"}
    flags["grouped"] = call.heads > call.kv_heads
    scaled = ["attention", f"attention {call.kernel}", kind, f"head of {width}", f"{kind} head of {width}"]
    scaled += [trait for flag, holds in flags.items() if holds for trait in (f"attention {flag}", f"{kind} {flag}")]
    scaled += [f"dropout with head of {width}"] * call.dropout
    # The backward pass gives each block of keys to a core, and the forward pass each block of queries.
    owned, other = (call.keys, call.queries) if call.backward else (call.queries, call.keys)
    blocks = call.batch * call.heads * math.ceil(owned / ATTENTION_BLOCK)
    longest = min(other, call.window or other)
    seen = call.pairs / owned + ATTENTION_BLOCK / 2 if call.causal else longest + -longest % (ATTENTION_BLOCK // 2)
    peak = hardware.peak("tf32" if call.dtype == "fp32" and "tf32" in hardware.peaks else call.dtype)
    each = (10 if call.backward else 4) * ATTENTION_BLOCK * width / peak
    # The backward pass has passes over memory before and after its main kernel, which nothing hides.
    extra = BACKWARD_PASSES * call.bytes / hardware.bandwidth / (blocks * each) * call.backward
    return Terms(_blocked, (blocks, seen + extra, longest, each), call.bytes, (["attention", kind], scaled, [kind]))


def _memory_bound(kernel: MemoryBound, hardware: Hardware) -> Terms:
    kind, named = kernel.kind, f"{kernel.kind} {kernel.operator}"
    floor: list[str] = [kind, named] if kernel.operator else [kind]
    width = "wide" if kernel.dtype in ("fp32", "fp64") else "narrow"
    scaled = [*floor, *(f"{each} {width}" for each in floor)]
    if kernel.elements and kind in ("strided", "transpose", "cast", "concat", "fused"):
        # These wait for their instructions more than for memory, so an element costs much the same at any width.
        scaled.append(f"{kind} {_octave(kernel.bytes / kernel.elements, 1.5):.2g} bytes an element")
    if kernel.row and (kind == "column_reduction" or "batch_norm" in kernel.operator):
        # The fewer its results, the fewer cores have work.
        scaled.append(f"{named} into {_octave(kernel.elements / kernel.row, 2)}")
        scaled.append(f"{named} over {_octave(kernel.row, 8)}")
    elif kernel.row:
        scaled += [f"{each} row of {_octave(kernel.row, 2)}" for each in floor]
    if kernel.row > 1 and kind in ("norm", "norm_backward", "softmax", "reduction", "sort"):
        # A core takes up one row at a time, however short it is.
        by_rows = kernel.elements / kernel.row * ROW_SECONDS / hardware.cores
        return Terms(_given, (by_rows,), kernel.bytes, (floor, floor.copy(), scaled))
    return Terms(_given, (0,), kernel.bytes, (floor, [], scaled))


def _octave(value: float, base: float) -> float:
    """The nearest power of `base`."""
    power: float = base ** round(math.log(max(value, 1e-3), base))
    return power
