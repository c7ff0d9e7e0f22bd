"""What fills the peak of memory."""

from collections.abc import Iterator

from runner import units
from runner.report.blocks import Block, Chart, number, table_of, text
from runner.report.charts import Mark, rows
from runner.report.module_charts import shares_chart
from runner.results.records import MemoryPicture


def memory_blocks(picture: MemoryPicture) -> Iterator[Block]:
    if not (peak := sum(picture.parts.values())):
        return

    def label(part: str) -> str:
        return units.size(picture.parts[part]) + ", inferred" * (part in picture.inferred)

    lanes = [
        (part, [Mark(0, f"{part}: {units.percent(size / peak)}", end=size / peak, label=label(part))])
        for part, size in picture.parts.items()
        if size
    ]
    when = f" It falls in the {picture.phase} phase." if picture.phase else ""
    note = f"What one chip holds at its peak of {units.size(peak)}.{when}"
    if picture.inferred:
        note += " A trace does not show what was allocated before it. Inferred sizes follow from the gradients'."
    yield Chart("Memory at the peak", rows(lanes, units.exact_percent), note)
    if modules := [(name, size) for name, size in picture.activations.items() if size]:
        note = "As shares of the peak, by the module that made them."
        yield shares_chart("Activations by module", modules, peak, units.size, "measured", note)
        table = [{"module": text(name), "activations": number(size, units.size)} for name, size in modules]
        yield table_of("Activations of every module", table, folded=True)
