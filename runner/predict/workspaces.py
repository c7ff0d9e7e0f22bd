"""The memory that a kernel takes only while it runs."""

from math import ceil

from runner.predict.kernels import ITEM_BYTES, Attention, Kernel, MemoryBound
from runner.results.presets import Preset

FP32 = 4
# Of torch's reduction on CUDA (ATen/native/cuda/Reduce.cuh), where a thread takes four columns.
BLOCK_COLUMNS, BLOCK_ROWS, BLOCKS_A_MULTIPROCESSOR = 128, 4, 16
LEAST_VALUES_A_THREAD, MOST_VALUES_A_THREAD = 16, 256


def workspace_of(operator: str, kernel: Kernel, first_elements: int, preset: Preset) -> int:
    """`first_elements` are those of the operator's first argument."""
    if isinstance(kernel, Attention) and kernel.backward:
        # It sums the queries' gradient in fp32, and has those of shared keys for each query head.
        shared = 2 * kernel.keys * ITEM_BYTES[kernel.dtype] * (kernel.kv_heads < kernel.heads)
        return round(kernel.batch * kernel.heads * kernel.head_size * (FP32 * kernel.queries + shared))
    if not isinstance(kernel, MemoryBound):
        return 0
    if operator == "embedding_dense_backward":
        return FP32 * first_elements  # It sums the rows of each token in fp32 first.
    if operator == "sum" and kernel.kind == "column_reduction" and (cores := preset.cores.get("multiprocessors")):
        return _partial_sums(kernel.row, kernel.elements // kernel.row, round(cores.value))
    return 0


def _partial_sums(rows: int, columns: int, multiprocessors: int) -> int:
    """Several blocks share the rows of a long column, as in a bias's gradient."""
    values, blocks = ceil(rows / BLOCK_ROWS), ceil(columns / BLOCK_COLUMNS)
    wanted = multiprocessors * BLOCKS_A_MULTIPROCESSOR
    if values < MOST_VALUES_A_THREAD or blocks > wanted:
        return 0
    sharing = max(min(ceil(wanted / blocks), ceil(values / LEAST_VALUES_A_THREAD)), ceil(values / MOST_VALUES_A_THREAD))
    return FP32 * columns * sharing * BLOCK_COLUMNS * (sharing > 1)
