"""How the decoding kernels divide their work. The sizes were chosen on an H200, by the time of a whole step."""

from runner.optimize.kernels.launch import block_for

Options = dict[str, int]


def matvec_tiles(rows: int, depth: int, bits: int, processors: int) -> Options:
    """For a matrix of `rows` x `depth` weights, each of `bits`."""
    each = 128 // bits
    warps = min(max(block_for(depth) // (32 * each), 1), 8 if bits > 8 else 4)
    tile = 4 if bits > 8 else 16 if bits == 8 else 8
    return {"ROWS": tile, "LANES": 32 * warps, "EACH": each, "AHEAD": 0, "num_warps": warps, "num_stages": 1}


def matmul_tiles(rows: int, depth: int, bits: int, tokens: int, processors: int) -> Options:
    is_wide = rows > 32 * processors or tokens > 16
    tile, block, warps, stages = (64, 128, 4, 4) if is_wide else (16, 512, 2, 3)
    block = min(block * 16 // max(bits, 16), max(block_for(depth), 32))
    options = {"ROWS": tile, "TOKENS": max(block_for(tokens), 16), "BLOCK": block}
    return options | {"AHEAD": 0, "num_warps": warps, "num_stages": stages}


def attention_tiles(heads: int, width: int, bits: int, processors: int) -> Options:
    """For `heads` key heads in the whole batch."""
    splits = min(block_for(max(processors // heads, 1) + 1) // 2, 32)
    keys = min(max(2**18 // (block_for(width) * bits), 16), 128)
    return {"SPLITS": splits, "KEYS": keys, "AHEAD": 2**15, "num_warps": 4, "num_stages": 1 if splits >= 8 else 3}
