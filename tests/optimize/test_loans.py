"""What is lent from a graph's memory is never overwritten. A write to that memory stands for the next replay."""

import pytest
import torch

from runner.optimize.compile.loans import Buffer, Lender, Loan, borrowed, hand_out


def new_loan(may_lend=True):
    """Of two halves of a matrix. Also gives the memory, as a graph sees it."""
    stacked = torch.arange(8.0).view(2, 4).clone()
    return Loan([half.data for half in stacked], object(), may_lend), borrowed(stacked)


def test_a_result_that_is_let_go_in_time_is_never_copied():
    loan, memory = new_loan()
    for _ in range(2):
        [[first, second]] = hand_out([loan])
        assert (first.data_ptr(), loan.offset_of(second[1:]), loan.is_in_use()) == (memory.data_ptr(), 20, True)
        del first, second
        assert not loan.is_in_use()
        loan.vacate()


def test_a_view_that_is_kept_moves_out_and_later_results_are_copies():
    loan, _ = new_loan()
    kept = hand_out([loan])[0][1][2:].detach()
    before = kept.data_ptr()
    loan.vacate()
    assert (kept.data_ptr() != before, kept.tolist(), loan.lend()) == (True, [6, 7], None)
    assert not vars(kept.untyped_storage())


def test_a_copy_stands_for_the_memory_until_it_is_written():
    loan, memory = new_loan(may_lend=False)
    [[first, second]] = hand_out([loan])
    memory.zero_()
    assert (first.tolist(), second.tolist(), loan.offset_of(second)) == ([0, 1, 2, 3], [4, 5, 6, 7], 16)
    assert [loan.offset_of(each) for each in (second.clone(), second.add_(1))] == [None, None]


def test_an_input_is_in_use_as_long_as_its_twin():
    buffer, twin = Buffer(torch.empty(4).untyped_storage()), torch.ones(8)[4:]
    buffer.mirror(twin)
    assert (buffer.is_in_use(), buffer.offset_of(twin[1:])) == (True, 4)
    del twin
    assert not buffer.is_in_use()


def test_a_lender_that_is_dropped_leaves_torch_as_it_was():
    before, lender = dict(vars(torch.Tensor)), Lender()
    assert dict(vars(torch.Tensor)) != before
    del lender
    assert dict(vars(torch.Tensor)) == before


@pytest.mark.parametrize("exports", [True, False])
def test_a_tensor_moves_out_before_another_library_gets_its_address(exports):
    before, lender, (loan, memory) = dict(vars(torch.Tensor)), Lender(), new_loan()
    lender.loans.append(loan)
    [[first, _]] = hand_out([loan])
    shared = torch.from_dlpack(first if exports else first.clone())
    assert (lender.was_exposed, first.data_ptr() != memory.data_ptr()) == (exports, exports)
    lender.close()
    assert (shared.tolist(), first.data_ptr() != memory.data_ptr()) == ([0, 1, 2, 3], True)
    assert dict(vars(torch.Tensor)) == before
