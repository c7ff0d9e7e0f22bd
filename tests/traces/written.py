"""Traces written by hand in the profilers' formats, so that every time is known. Times are microseconds."""

import itertools
import json

H100 = "NVIDIA H100 80GB HBM3"
GEMM = "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNN"
BF16 = "c10::BFloat16"


class Trace:
    def __init__(self, device=H100, rank=None, ranks=None):
        self.events, self._links = [], itertools.count(1)
        self.header = {"deviceProperties": [{"id": 0, "name": device}] if device else []}
        if rank is not None:
            self.header["distributedInfo"] = {"rank": rank, "world_size": ranks}

    def add(self, cat, name, start, length, tid=1, **args):
        self.events.append({"ph": "X", "cat": cat, "name": name, "tid": tid, "ts": start, "dur": length, "args": args})
        return self

    def range(self, name, start, end):
        return self.add("user_annotation", name, start, end - start)

    def operator(self, name, start, dims, types=None, values=None):
        args = {"Input Dims": dims, "Input type": types or [BF16] * len(dims)}
        return self.add("cpu_op", name, start, 3, **args, **({"Concrete Inputs": values} if values else {}))

    def kernel(self, name, launched, start, end, **args):
        link = next(self._links)
        if launched is not None:
            self.add("cuda_runtime", "cudaLaunchKernel", launched + 1, 1, correlation=link)
        return self.add("kernel", name, start, end - start, tid=7, correlation=link, device=0, **args)

    def matmul(self, launched, start, end, size=1000):
        return self.operator("aten::mm", launched, [[size, 1000], [1000, 1000]]).kernel(GEMM, launched, start, end)

    def all_reduce(self, launched, start, end, elements, ranks):
        told = {"Collective name": "allreduce", "In msg nelems": elements, "Group size": ranks, "dtype": "Float"}
        return self.kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL", launched, start, end, **told)

    def write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({**self.header, "traceEvents": self.events}, indent=1))
        return path


def kernel_details(path, *kernels):
    """Each kernel is its type, its inputs' shapes and its outputs', and maybe the inputs' formats. It takes 10 µs."""
    lines = [
        "Name,Type,Accelerator Core,Start Time(us),Duration(us),Input Shapes,Input Data Types,Input Formats,"
        "Output Shapes,Output Formats"
    ]
    for number, (kind, inputs, outputs, *formats) in enumerate(kernels):
        cells = [f"aclnn_{kind}", kind, "AI_CORE", f"{1736408883000000 + 10 * number}.000\t", "10", f'"""{inputs}"""']
        lines.append(",".join([*cells, "DT_BF16", *(formats or ["ND;ND"]), f'"""{outputs}"""', "ND"]))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\r\n".join(lines) + "\r\n", newline="")
    return path
