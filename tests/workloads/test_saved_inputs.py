"""Inputs are restored off the clock."""

import pytest
import torch

from runner.stages.workload.operators import Operator
from runner.workloads.saved_inputs import SavedInputs
from tests.sample_code import QUICK

SEEN = []


def doubled_in_place(x):
    SEEN.extend([] if x.is_meta else [float(x.sum())])
    return x.data.mul_(2)  # as a kernel would, with no change of version


doubling = Operator("doubling", doubled_in_place, shapes=[(4, 4)], candidate=doubled_in_place)


def test_an_operator_that_works_in_place_always_gets_the_same_inputs(run_here):
    SEEN.clear()
    settings = ["dtype=fp32", "pipeline=[workload,benchmark]", *QUICK, "benchmark.metrics=[speedup,peak_memory]"]
    assert run_here("workload=operators", f"workload.modules={__name__}", *settings).exit_status == 0
    assert len(SEEN) > 10 and len(set(SEEN)) == 1


@pytest.mark.parametrize(
    "tensor",
    [
        torch.full((3,), torch.nan),
        torch.ones(1).expand(4),
        torch.tensor(1.0),
        torch.ones(2, dtype=torch.bool),
        torch.ones(2, dtype=torch.bfloat16),
        torch.ones(2, dtype=torch.complex128).conj(),
        torch.ones(2, 3).T,
        torch.eye(2).to_sparse(),
    ],
)
def test_only_what_was_written_is_kept(tensor):
    written = torch.ones(4)
    saved = SavedInputs([tensor, written])
    written.numpy()[0] = 7  # as a kernel would, unseen by torch
    saved.keep_written()
    saved.restore()
    assert len(saved.copies()) == 1 and written.tolist() == [1] * 4


def test_with_originals_at_hand_only_a_written_input_is_copied():
    tensors, originals = [torch.ones(4), torch.ones(4)], [torch.ones(4), torch.ones(4)]
    saved = SavedInputs(tensors, originals)
    assert [copy.data_ptr() for copy in saved.copies()] == [original.data_ptr() for original in originals]
    tensors[1].numpy()[0] = 7
    saved.keep_written()
    originals[1].zero_()
    saved.restore()
    assert len(saved.copies()) == 1 and tensors[1].tolist() == [1] * 4


def test_an_input_that_both_builds_share_is_no_original_of_itself():
    shared = torch.ones(4)
    saved = SavedInputs([shared.detach()], [shared.detach()])
    shared.mul_(2)
    saved.keep_written()
    saved.restore()
    assert shared.tolist() == [1] * 4
