"""The record log that FlagGems' summary scripts read: a line for each operator and dtype."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from runner.dtypes import TORCH_NAMES
from runner.pipeline import Facts

RECORD_FILE = "record.log"
TORCH_DTYPES = TORCH_NAMES | {"tf32": "float32", "amp_bf16": "float32"}


def write_record_log(path: Path, cases: Iterable[Facts], level: str) -> None:
    """Skipped cases are left out: those scripts take an entry with no latency for a failure."""
    ran = [case for case in cases if case.get("seconds") or case["status"] == "failed"]
    mode = next((case["seconds"]["mode"] for case in ran if case.get("seconds")), None)
    entries: dict[tuple[str, str], list[Facts]] = defaultdict(list)
    for case in ran:
        work = case["work"]
        # Their `_backward` entries time the backward pass alone, so ours must not pair with those.
        name = work.get("op", case["name"]) + ("_forward_backward" if work["step"] == "backward" else "")
        entries[name, f"torch.{TORCH_DTYPES.get(work['dtype'], work['dtype'])}"].append(_entry(case))
    lines = (
        {"op_name": name, "dtype": dtype, "mode": mode, "level": level, "result": result}
        for (name, dtype), result in entries.items()
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"[INFO] {json.dumps(line)}\n" for line in lines), encoding="utf-8")


def _entry(case: Facts) -> Facts:
    def metric(name: str, value: float | None, unit: float = 1) -> float | None:
        return value / unit if value and name in (case.get("metrics") or ()) else None

    speedup, bytes_per_second = case.get("speedup"), case.get("bytes_per_second")
    return {
        "legacy_shape": None,
        "shape_detail": case.get("inputs"),
        "latency_base": metric("latency_base", (case.get("baseline_seconds") or {}).get("median"), 1e-3),
        "latency": metric("latency", (case.get("seconds") or {}).get("median"), 1e-3),
        "gbps_base": metric("gbps", bytes_per_second / speedup if bytes_per_second and speedup else None, 1e9),
        "gbps": metric("gbps", bytes_per_second, 1e9),
        "speedup": metric("speedup", speedup),
        "accuracy": None,
        "tflops": metric("tflops", case.get("flops_per_second"), 1e12),
        "utilization": metric("mfu", case.get("mfu")),
        "compared_speedup": None,
        "error_msg": case["reason"] if case["status"] == "failed" else None,
    }
