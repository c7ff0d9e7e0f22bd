import logging
import os
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.errors import RunError
from runner.pipeline import UndoLog


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(["attribute", "item", "open", "close"]), st.sampled_from("abc"), st.integers()))
)
def test_any_changes_in_any_nesting_are_undone(steps):
    owner, mapping = SimpleNamespace(a="a"), {"b": "b"}
    with UndoLog() as root:
        scopes = [(root, None)]
        for action, name, value in steps:
            undo = scopes[-1][0]
            if action == "attribute":
                undo.set_attribute(owner, name, value)
            elif action == "item":
                undo.set_item(mapping, name, value)
            elif action == "open":
                scopes.append((undo.scope(), (dict(vars(owner)), dict(mapping))))
            elif len(scopes) > 1:
                undo.unwind()
                assert (vars(owner), mapping) == scopes.pop()[1]
    assert (vars(owner), mapping) == ({"a": "a"}, {"b": "b"})


def test_inherited_and_static_attributes_come_back_as_they_were():
    class Base:
        @staticmethod
        def which():
            return "base"

    class Child(Base):
        pass

    child = Child()
    with UndoLog() as undo:
        for owner in (Base, Child, child):
            undo.set_attribute(owner, "which", None)
    assert child.which() == "base"
    assert "which" not in vars(Child) | vars(child)


def test_variables_and_handlers(monkeypatch):
    monkeypatch.setenv("UNDO_KEPT", "1")
    logger, handler = logging.getLogger("undo test"), logging.NullHandler()
    with UndoLog() as undo:
        undo.set_environment("UNDO_KEPT", None)
        undo.set_environment("UNDO_NEW", "2")
        undo.add_log_handler(logger, handler)
        assert (os.getenv("UNDO_KEPT"), os.getenv("UNDO_NEW"), logger.handlers) == (None, "2", [handler])
    assert (os.getenv("UNDO_KEPT"), os.getenv("UNDO_NEW"), logger.handlers) == ("1", None, [])


@pytest.mark.parametrize(("thrown", "raised"), [(ValueError, RunError), (KeyboardInterrupt, KeyboardInterrupt)])
def test_a_failing_undo_stops_no_other(thrown, raised):
    order = []

    def fail():
        raise thrown

    with pytest.raises(raised), UndoLog() as undo:
        undo.defer("first", lambda: order.append("first"))
        undo.defer("second", fail)
        undo.defer("third", lambda: order.append("third"))
    assert order == ["third", "first"]
