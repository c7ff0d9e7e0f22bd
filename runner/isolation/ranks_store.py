"""How the ranks that torchrun started hand their records to rank 0. Their hosts need share no folder."""

import logging
import os
import time
from datetime import timedelta
from typing import Any

import msgspec

from runner.results.result import Result, result_from_json, result_to_json

SECONDS_FOR_THE_OTHERS = 60
SECONDS_AFTER_A_FAILURE = 3

log = logging.getLogger(__name__)


def _store(name: str) -> Any:
    """The one that torchrun's agent keeps for as long as the job runs."""
    import torch.distributed as dist

    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=SECONDS_AFTER_A_FAILURE))
    return dist.PrefixStore(f"mfu-runner/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{name}", store)


def hand_over(name: str, records: list[Result]) -> None:
    try:
        _store(name).set(os.environ["RANK"], msgspec.json.encode(list(map(result_to_json, records))))
    except (RuntimeError, OSError) as error:
        log.warning("This rank's figures did not reach rank 0: %s", error)


def collect(name: str, has_failed: bool) -> list[Result]:
    """Those of the other ranks that come in time."""
    waiting, records = {str(rank) for rank in range(1, int(os.environ["WORLD_SIZE"]))}, list[Result]()
    try:
        store = _store(name) if waiting else None
        deadline = time.monotonic() + (SECONDS_AFTER_A_FAILURE if has_failed else SECONDS_FOR_THE_OTHERS)
        while store and waiting and time.monotonic() < deadline:
            for rank in [rank for rank in waiting if store.check([rank])]:
                waiting.remove(rank)
                records += map(result_from_json, msgspec.json.decode(store.get(rank)))
            time.sleep(0.05)
    except (RuntimeError, OSError) as error:
        log.warning("The other ranks' figures did not arrive: %s", error)
    return records
