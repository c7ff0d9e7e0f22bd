"""Kernel and collective times that others have published, read from ../shared/data as samples."""

import csv
import gzip
import json
import math
import zlib
from collections import Counter
from pathlib import Path

from runner.predict.kernels import Attention, Collective, Matmul, MemoryBound
from runner.predict.samples import Sample

DATA = Path(__file__).parents[3] / "shared" / "data"
DEVICES = {"a100": "NVIDIA A100-SXM4-80GB", "h100_sxm": "NVIDIA H100 80GB HBM3", "h200": "NVIDIA H200"}
BYTES = {"torch.bfloat16": 2, "torch.float16": 2, "torch.float32": 4, "FLOAT16": 2, "FLOAT": 4}
ASCEND_FILES = {
    "add": ("pointwise", "add"),
    "mul": ("pointwise", "mul"),
    "rmsnorm": ("norm", "npu_rms_norm"),
    "addrmsnorm": ("fused", ""),
    "layernormv3": ("norm", "native_layer_norm"),
}
ASCEND_TYPES = {
    "Add": ("pointwise", "add"),
    "Mul": ("pointwise", "mul"),
    "RealDiv": ("pointwise", "div"),
    "FastGelu": ("pointwise", "gelu"),
    "Cast": ("cast", "_to_copy"),
    "ZerosLike": ("fill", "zeros_like"),
    "ApplyAdamW": ("optimizer", "_fused_adamw"),
    "LayerNormV3": ("norm", "native_layer_norm"),
    "ScaledMaskedSoftmax": ("softmax", "_softmax"),
}


def rows_of(name):
    with (gzip.open if name.endswith(".gz") else open)(DATA / name, "rt", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def fold_of(key, folds):
    """The same for every row of one shape, so that no twin of a judged row is fitted to."""
    return zlib.crc32(repr(key).encode()) % folds


def gemms(soc):
    rows = (row for row in rows_of("throughput/aiconfigurator_gemm_bf16.csv.gz") if row["device"] == DEVICES[soc])
    return [Sample(Counter([Matmul(*(int(row[key]) for key in "mnk"))]), float(row["latency"]) / 1e3) for row in rows]


def collectives(soc):
    """`message_size` counts elements."""
    found = []
    for row in rows_of("throughput/aiconfigurator_nccl.csv"):
        if row["device"] == DEVICES[soc] and row["nccl_dtype"] == "half":
            kind = row["op_name"].replace("alltoall", "all_to_all")
            found.append(
                (Collective(kind, 2 * int(row["message_size"]), int(row["num_gpus"])), float(row["latency"]) / 1e3)
            )
    return found


def ascend_910b4_1():
    """A row of a single call may have met a cold chip, and counts for little in a fit."""
    samples = []
    for row in rows_of("ascend/kernel_times.csv"):
        if "910B4_1" in row["file"] and (kernel := _ascend_kernel(row)):
            samples.append(Sample(Counter([kernel]), float(row["median_us"]) / 1e6, min(1, int(row["samples"]) / 5)))
    return samples


def _ascend_kernel(row):
    family, item = row["file"].split("_")[0], BYTES.get(row["inputs_dtype"].split("'")[1])
    if family not in (*ASCEND_FILES, "matmulv2", "matmulv3", "batchmatmulv2", "ringmlaprefillbf16kernel") or not item:
        return None
    inputs, outputs = json.loads(row["inputs_shape"]), json.loads(row["outputs_shape"])
    if family.startswith("matmul"):
        return Matmul(*outputs[0], inputs[0][1])
    if family == "batchmatmulv2":
        return Matmul(*outputs[0][1:], inputs[0][2], batch=outputs[0][0], layout="nn")
    if family.startswith("ringmla"):
        # Scores over 192 and values of 128 are the FLOPs of heads of 160. A call with two lengths has no mask given.
        length, heads, _ = inputs[0]
        return Attention(1, heads, heads, length, length, 160, causal=True) if inputs[2][0] == length else None
    return _memory_bound(
        *ASCEND_FILES[family], [(shape, item) for shape in inputs], [(shape, item) for shape in outputs]
    )


def _memory_bound(kind, operator, inputs, outputs):
    elements = max(math.prod(shape) for shape, _ in (*inputs, *outputs))
    kind = "strided" if kind == "pointwise" and any(1 < math.prod(each) < elements for each, _ in inputs) else kind
    moved = sum(math.prod(shape) * item for shape, item in (*inputs, *outputs))
    return MemoryBound(kind, moved, elements, operator, "fp32" if outputs[0][1] == 4 else "bf16")


def ascend_910b1():
    samples = []
    for row in rows_of("ascend/transformer_2023/kernel_details.csv"):
        if row["Type"] in ("MatMul", *ASCEND_TYPES):
            inputs, outputs = _tensors(row, "Input"), _tensors(row, "Output")
            if row["Type"] == "MatMul":
                kernel = Matmul(*outputs[0][0], inputs[0][0][1], "fp16")
            elif inputs and outputs and math.prod(outputs[0][0]) > 2**20:
                kernel = _memory_bound(
                    *ASCEND_TYPES[row["Type"]], [] if row["Type"] == "ZerosLike" else inputs, outputs
                )
            else:
                continue
            samples.append(Sample(Counter([kernel]), float(row["Duration(us)"]) / 1e6))
    return samples


def hccl_all_reduces():
    """Among 8 chips of a host. The transit time leaves out the wait for the other ranks."""
    steps = json.loads((DATA / "ascend/alexnet_ddp_level1/communication.json").read_text())
    calls = [call for step in steps.values() for name, call in step["collective"].items() if "allReduce" in name]
    return [
        (
            Collective("all_reduce", call["Communication Bandwidth Info"]["HCCS"]["Transit Size(MB)"] * 1e6 / 1.75, 8),
            call["Communication Time Info"]["Transit Time(ms)"] / 1e3,
        )
        for call in calls
    ]


def _tensors(row, side):
    pairs = zip(row[f"{side} Shapes"].strip('"').split(";"), row[f"{side} Data Types"].split(";"), strict=False)
    return [
        ([int(size) for size in shape.split(",")], BYTES[dtype]) for shape, dtype in pairs if shape and dtype in BYTES
    ]
