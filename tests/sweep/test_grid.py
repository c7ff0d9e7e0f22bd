import itertools
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.overrides import Axis
from runner.config.quoting import quote
from runner.sweep.grid import Grid


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.text(max_size=80), min_size=2, max_size=3), min_size=1, max_size=3))
def test_points_are_the_product_and_have_safe_folders(values):
    axes = [Axis(f"key{number}", tuple(map(quote, texts))) for number, texts in enumerate(values)]
    grid = Grid(axes, [])
    points = [grid.point(index) for index in range(grid.size)]
    expected = itertools.product(*([f"{axis.key}={value}" for value in axis.values] for axis in axes))
    assert [tuple(point.overrides) for point in points] == list(expected)
    assert len({point.folder.lower() for point in points}) == grid.size
    assert all(re.fullmatch(r"\w{1,48}", point.folder, re.ASCII) for point in points)
    assert all(grid.index_of(grid.positions_of(index)) == index for index in range(grid.size))


def test_paired_axes_advance_together():
    axes = [Axis("batch", ("1", "2")), Axis("dtype", ("a", "b")), Axis("seq", ("8", "4"))]
    grid = Grid(axes, ["batch", "seq"])
    assert [grid.point(index).folder for index in range(grid.size)] == ["0_1_a_8", "1_1_b_8", "2_2_a_4", "3_2_b_4"]
