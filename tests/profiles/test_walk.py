import pytest

from runner.profiles.events import Kernel, Label
from runner.profiles.timeline import Timeline
from runner.profiles.walk import walk


@pytest.mark.parametrize(("kind", "expected"), [("npu", "aten::mm"), ("cuda", "ours::layer")])
def test_a_launch_belongs_to_an_operator_around_it(kind, expected):
    with Timeline() as timeline:
        timeline.facts.kind = kind
        spans = [("step", 0, 99), ("aten::mm", 1, 5), ("ours::layer", 1, 9)]
        timeline.add_hosts([(*span, timeline.number_of(Label(name, "operator")), 0, -1, 0) for name, *span in spans])
        timeline.add_launches([(1, 5, 0), (2, 10, 0)])
        kernel = timeline.number_of(Label("kernel", "kernel"))
        timeline.add_kernels([(2, 30, 40, kernel, 0), (1, 20, 30, kernel, 0)])
        kernels = sorted((item for item in walk(timeline) if type(item) is Kernel), key=lambda kernel: kernel.start)
        assert [kernel.operator for kernel in kernels] == [expected, None]
