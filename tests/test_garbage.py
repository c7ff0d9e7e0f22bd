import gc
import weakref

from runner.garbage import FROZEN_BY_PYTHON, frozen_afterwards
from runner.undo import UndoLog


class Cycle:
    def __init__(self):
        self.itself = self


def test_freezing_for_a_run_keeps_none_of_the_callers_garbage(monkeypatch):
    monkeypatch.setattr("runner.garbage._FROZEN_FOR_GOOD._flag", False)
    gc.unfreeze()
    earlier, held = weakref.ref(Cycle()), Cycle()
    with UndoLog() as undo:
        with frozen_afterwards(undo):
            pass
        assert earlier() is None and gc.get_freeze_count() > FROZEN_BY_PYTHON
        later, held = weakref.ref(Cycle()), weakref.ref(held)
        gc.collect()
        assert later() is None
    gc.collect()
    assert held() is None and gc.isenabled()
