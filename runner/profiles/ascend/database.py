"""ascend_pytorch_profiler.db, and msprof's own database, which it extends with the host's operators."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any

from runner.errors import InputError
from runner.profiles.ascend.labels import FLOPS_DOMAIN, kernel_label, kernel_name, operator_label
from runner.profiles.collectives import transfer_of
from runner.profiles.events import Label
from runner.profiles.json_events import require_readable_size
from runner.profiles.spill import ROWS_A_WINDOW
from runner.profiles.timeline import Timeline
from runner.profiles.walk import Progress

TORCH_OP, PYTHON_TRACE = 50001, 50003
THREAD = "globalTid & 0xFFFFFFFF"
OF_A_LABEL = (
    *("name", "opType", "taskType", "inputShapes", "inputDataTypes", "inputFormats"),
    *("outputShapes", "outputFormats", "hf32Eligible"),
)


def read_database(path: Path, timeline: Timeline, progress: Progress, in_detail: bool) -> None:
    require_readable_size(path, path.stat().st_size)
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?immutable=1", uri=True)) as connection:
            database = Database(connection, timeline)
            if not database.columns("STRING_IDS"):
                raise InputError(f"{path} is a database, but not one of an Ascend profiler.")
            database.read_kernels()
            progress(0.4)
            database.read_collectives()
            database.read_operators(in_detail)
            progress(0.9)
            database.read_ranges_and_facts()
    except sqlite3.Error as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Copy it again.") from error


class Database:
    """A table is there only if the profiler's settings call for it, and a column only from some version on."""

    def __init__(self, connection: sqlite3.Connection, timeline: Timeline) -> None:
        self.connection, self.timeline = connection, timeline
        self.text = lru_cache(1 << 16)(self._text)

    def columns(self, table: str) -> set[str]:
        return {row[1] for row in self.connection.execute(f"PRAGMA table_info({table})")}

    def _text(self, number: int | None) -> str | None:
        found = self.connection.execute("SELECT value FROM temp.strings WHERE id = ?", (number,)).fetchone()
        return found[0] if found else None

    def _select(self, tables: str, query: str) -> Iterator[list[Any]]:
        if all(map(self.columns, tables.split())):
            cursor = self.connection.execute(query)
            yield from iter(lambda: cursor.fetchmany(ROWS_A_WINDOW), [])

    def _or_null(self, table: str, *names: str) -> str:
        present = self.columns(table)
        return ", ".join(f"{table}.{name}" if name in present else "NULL" for name in names)

    def read_kernels(self) -> None:
        # torch_npu gives its table of strings no index.
        self.connection.execute("CREATE TEMP TABLE strings (id INTEGER PRIMARY KEY, value TEXT)")
        self.connection.execute("INSERT OR IGNORE INTO temp.strings SELECT id, value FROM STRING_IDS")

        @lru_cache(maxsize=1 << 14)
        def number_of(name: int, *strings: int | None) -> int:
            label = kernel_label(self.text(name) or "", *map(self.text, strings))
            self.timeline.facts.has_kernel_shapes |= label.task is not None
            return self.timeline.number_of(label)

        query = f"""
            SELECT ifnull(connectionId, -1), startNs, endNs, deviceId, {self._or_null("COMPUTE_TASK_INFO", *OF_A_LABEL)}
            FROM COMPUTE_TASK_INFO JOIN TASK USING (globalTaskId) WHERE endNs >= startNs AND startNs > 0
        """
        for rows in self._select("COMPUTE_TASK_INFO TASK", query):
            self.timeline.add_kernels(
                [(link, start, end, number_of(*label), device) for link, start, end, device, *label in rows]
            )

    def read_collectives(self) -> None:
        query = "SELECT id, name FROM ENUM_HCCL_DATA_TYPE"
        dtypes = {number: name for rows in self._select("ENUM_HCCL_DATA_TYPE", query) for number, name in rows}
        busiest = next(iter(self.timeline.devices), 0)

        def number_of(name: int, count: int | None, dtype: int | None, ranks: int | None) -> int:
            text = kernel_name(self.text(name) or "")
            transfer = transfer_of(text, int(count or 0), dtypes.get(dtype, ""), ranks or None, is_one_part=True)
            return self.timeline.number_of(kernel_label(text, None, "COMMUNICATION", transfer=transfer))

        sizes = self._or_null("COMMUNICATION_OP", "count", "dataType", "rankSize")
        query = f"SELECT ifnull(connectionId, -1), startNs, endNs, opName, {sizes} FROM COMMUNICATION_OP"
        for rows in self._select("COMMUNICATION_OP", query):
            self.timeline.add_kernels(
                [(link, start, end, number_of(*label), busiest) for link, start, end, *label in rows]
            )

    def read_operators(self, in_detail: bool) -> None:
        @lru_cache(maxsize=1 << 14)
        def number_of(kind: int, name: int, *inputs: int | None) -> int:
            # torch_npu writes the shapes under inputDtypes, and the dtypes under inputShapes.
            dims, types = sorted(map(self.text, inputs), key=lambda text: any(map(str.isalpha, text or "")))
            text = self.text(name) or ""
            label = operator_label(text, dims, types) if kind == TORCH_OP else Label(text, "python")
            return self.timeline.number_of(label)

        # It declares the times as text.
        start, end = "CAST(startNs AS INTEGER)", "CAST(endNs AS INTEGER)"
        query = f"""
            SELECT {start}, {end}, {THREAD}, ifnull(sequenceNumber, -1), ifnull(fwdThreadId, 0),
                type, name, inputShapes, inputDtypes
            FROM PYTORCH_API WHERE type IN ({TORCH_OP}, {PYTHON_TRACE if in_detail else TORCH_OP})
        """
        for rows in self._select("PYTORCH_API", query):
            self.timeline.add_hosts([(row[0], row[1], number_of(*row[5:]), row[2], row[3], row[4]) for row in rows])
        query = f"""
            SELECT CONNECTION_IDS.connectionId, {start}, {THREAD} FROM PYTORCH_API
            JOIN CONNECTION_IDS ON CONNECTION_IDS.id = PYTORCH_API.connectionId WHERE type = {TORCH_OP}
        """
        for rows in self._select("PYTORCH_API CONNECTION_IDS", query):
            self.timeline.add_launches(rows)

    def read_ranges_and_facts(self) -> None:
        timeline, facts = self.timeline, self.timeline.facts
        query = f"""
            SELECT startNs, endNs, message, {THREAD} FROM MSTX_EVENTS WHERE endNs >= startNs
            AND {self._or_null("MSTX_EVENTS", "domainId")} IN (SELECT id FROM STRING_IDS WHERE value = '{FLOPS_DOMAIN}')
        """
        for rows in self._select("MSTX_EVENTS", query):
            facts.has_flop_ranges = True
            labels = (timeline.number_of(Label(self.text(row[2]) or "", "range")) for row in rows)
            timeline.add_hosts(
                [(row[0], row[1], label, row[3], -1, 0) for row, label in zip(rows, labels, strict=True)]
            )
        for rows in self._select("AICORE_FREQ", "SELECT freq FROM AICORE_FREQ WHERE freq > 0"):
            facts.clocks.update(megahertz * 1e6 for (megahertz,) in rows)
        for rows in self._select("RANK_DEVICE_MAP", "SELECT rankId FROM RANK_DEVICE_MAP WHERE rankId >= 0 LIMIT 1"):
            facts.rank = rows[0][0]
