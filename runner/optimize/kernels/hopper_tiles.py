"""The jobs of the Hopper matmul, the sizes of its tiles, and their order."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

TILE_ROWS = gl.constexpr(128)
HALF_ROWS = gl.constexpr(64)
TILE_COLUMNS = gl.constexpr(256)
# Operands arrive in slices of this many bytes a row. Four stages of them and the handover fill shared memory.
SLICE_BYTES = gl.constexpr(128)
MOST_STAGES = gl.constexpr(4)
# GATED_GRADS gives one stage to what the forward pass kept. TMA fetches that in steps of rows, a few steps ahead.
STEP_ROWS = gl.constexpr(16)
STEPS_AHEAD = gl.constexpr(3)
# The jobs. A tile of GATED is half x @ weight.T and half x @ second.T. Up to PLAIN it is x @ weight.T, then x @ weight.
# In PLAIN_GRADS, `second` lies below `weight`. WEIGHT_GRADS is x.T @ weight for each group of their rows.
GATED, EXPONENTIALS, ACTIVATED, PLAIN, GATED_GRADS, SLOPED, PLAIN_GRADS, WEIGHT_GRADS = map(gl.constexpr, range(8))


@gluon.jit
def corner_of(tile: gl.tensor, extent: gl.tuple, JOB: gl.constexpr) -> gl.tuple:
    """A tile's first row, its number across, the end of its rows, the first row of its group's weight, and its depth.

    Tiles go down a band of rows first, so that those in flight share their operands in the cache.
    """
    down, across, depth, band, rows, groups, _ = extent
    tile = gl.minimum(tile, down * across - 1)
    first = tile // (band * across) * band
    height = gl.maximum(gl.minimum(down - first, band), 1)
    within = tile % (band * across)
    line = first + within % height
    if JOB == WEIGHT_GRADS:
        # A band is a group.
        group = tile // (band * across)
        start = gl.load(groups[0] + group - 1, group > 0, 0)
        top, depth = group * rows + within % band * TILE_ROWS, gl.load(groups[0] + group) - start
        corner = (top, within // band, (group + 1) * rows, start, depth)
    elif len(groups):
        entry = groups[0] + 3 * line
        corner = (gl.load(entry), within // height, gl.load(entry + 1), gl.load(entry + 2) * groups[2], depth)
    else:
        corner = (line * TILE_ROWS, within // height, rows, gl.to_tensor(0), depth)
    return corner
