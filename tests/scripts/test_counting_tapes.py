"""A job's count sees an op that would else be played from its tape."""

import pytest
import torch

from runner.flops.live import LiveCount
from runner.optimize.ops.declaration import declaration_of, declare, register, taped
from runner.optimize.ops.tapes import Tapes
from runner.undo import UndoLog


def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def test_an_op_with_a_tape_is_counted_by_its_formula(monkeypatch):
    op, one = taped(declare("has_a_tape", kernels={"any": doubled}, fake=doubled, flops=lambda x: 7)), torch.ones(1)
    monkeypatch.setattr(Tapes, "play", lambda self, args: 3 * args[0])
    with UndoLog() as undo, torch.no_grad():
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            register(declaration_of(op), undo)
        assert op(one) == 3
        live = LiveCount("cpu", on_fault=pytest.fail)
        live.open()
        try:
            live.start()
            op(one)
        finally:
            (counted,) = live.close()
        assert (counted.model, op(one)) == (7, 3)
