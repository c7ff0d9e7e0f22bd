"""How the decoding kernels divide their work. The sizes were chosen on an H200, by the time of a whole step."""

from typing import NamedTuple

from runner.optimize.kernels.launch import block_for, blocks_in

Options = dict[str, int]
LANE_BITS = 128
"""What a thread loads at once."""
REGISTERS, MOST_SPLITS = 65536, 32
SPARE_BYTES = 2**14
"""Of shared memory, for what is not in a pipeline."""


class Chip(NamedTuple):
    processors: int
    shared_bytes: int
    """The most that one program may have."""


def _warps_for(depth: int, bits: int, most: int) -> int:
    return min(max(block_for(depth) * bits // (32 * LANE_BITS), 1), most)


def matvec_tiles(rows: int, depth: int, bits: int) -> Options:
    """For a matrix of `rows` x `depth` weights, each of `bits`."""
    warps = _warps_for(depth, bits, 8 if depth > 4096 else 4)
    return {"ROWS": 4, "LANES": 32 * warps, "EACH": LANE_BITS // bits, "num_warps": warps, "num_stages": 1}


def integer_tiles(rows: int, depth: int, bits: int, chip: Chip) -> Options:
    """`programs` is how many run at once. They fill the registers, and must all fit."""
    warps = _warps_for(depth, bits, 8 if depth <= 16384 else 16)
    is_one_load = depth * bits <= 32 * warps * LANE_BITS
    registers = 80 if is_one_load and bits == 8 else 128
    options = {"ROWS": 4 if is_one_load else 2, "LANES": 32 * warps, "num_warps": warps, "num_stages": 1}
    return options | {"maxnreg": registers, "programs": chip.processors * (REGISTERS // (32 * warps * registers))}


def matmul_tiles(rows: int, depth: int, bits: int, tokens: int, chip: Chip) -> Options:
    """A narrow matrix needs low tiles to reach every processor."""
    if bits < 16:
        tile, block, warps, stages = 32, 256, 4, 4
    elif tokens > 16:
        tile, block, warps, stages = 64 if rows > 32 * chip.processors else 32, 256, 4, 3
    else:
        tile, block, warps, stages = (64, 128, 4, 6) if rows > 32 * chip.processors else (16, 512, 2, 3)
    padded, size = max(block_for(tokens), 16), max(bits, 16) // 8
    block = min(block * 2 // size, max(block_for(depth), 32))
    while stages * (tile + padded) * block * size > chip.shared_bytes - SPARE_BYTES:
        block //= 2
    return {"ROWS": tile, "TOKENS": padded, "BLOCK": block, "num_warps": warps, "num_stages": stages}


def attention_tiles(heads: int, slots: int, width: int, bits: int, chip: Chip) -> Options:
    """For `heads` key heads in the whole batch. A short part of the context is one block, fetched ahead."""
    # Two stages of keys and of values must fit.
    room = block_for(chip.shared_bytes - SPARE_BYTES + 1) // 2
    keys = min(max(2 * room // (block_for(width) * bits), 16), 128)
    splits = min(block_for(max(chip.processors // heads, 1) + 1) // 2, block_for(blocks_in(slots, keys)), MOST_SPLITS)
    is_short = slots <= 2 * splits * keys
    options = {"SPLITS": splits, "KEYS": keys, "AHEAD": 2**15 if is_short else 0}
    return options | ({"num_warps": 8, "num_stages": 1} if is_short else {"num_warps": 4, "num_stages": 3})
