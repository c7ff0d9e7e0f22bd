"""One name and one size for a collective, however NCCL, HCCL or Gloo reports it."""

import re
from functools import lru_cache

from runner.profiles.events import Transfer

NAMES = {
    "reduce_scatter": "reduce_?scatter",
    "all_reduce": "all_?reduce",
    "all_gather": "all_?gather",
    "all_to_all": "all_?to_?all|moedistribute",
    "broadcast": "broadcast",
    "send_recv": "send|recv|receive",
    "barrier": "barrier",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}
OTHER = "other"
IN_PARTS = ("all_gather", "reduce_scatter")
ITEM_BYTES = {
    1: "char|byte|bool|int8|(float|fp)8",
    2: "half|short|16",
    8: "double|long|64",
    4: "float|int|32",
}


@lru_cache(maxsize=1024)
def collective_in(name: str) -> str:
    return next((ours for ours, pattern in NAMES.items() if re.search(pattern, name, re.IGNORECASE)), OTHER)


@lru_cache(maxsize=256)
def _item_bytes(dtype: str) -> int | None:
    return next((size for size, pattern in ITEM_BYTES.items() if re.search(pattern, dtype, re.IGNORECASE)), None)


def transfer_of(name: str, elements: int, dtype: str, ranks: int | None, *, is_one_part: bool = False) -> Transfer:
    """With `is_one_part`, the elements of a gather or a scatter are those of one rank."""
    collective = collective_in(name)
    parts = ranks if is_one_part and collective in IN_PARTS else 1
    return Transfer(collective, elements * (_item_bytes(dtype) or 0) * (parts or 0) or None, ranks)


def bus_bytes(transfer: Transfer) -> float | None:
    """What crosses one rank's link in a ring. The factors are those of nccl-tests' doc/PERFORMANCE.md."""
    if not (transfer.bytes and transfer.ranks):
        return None
    passes = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}.get(transfer.collective)
    return transfer.bytes * (passes * (transfer.ranks - 1) / transfer.ranks if passes else 1)
