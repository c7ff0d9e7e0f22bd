"""Only positions that the caller gives are searched for packed documents."""

import torch
import transformers
from transformers import masking_utils

from runner.optimize.call.packing import skip_needless_search
from runner.undo import UndoLog


def test_the_search_runs_only_on_the_callers_positions(monkeypatch):
    config = transformers.GPT2Config(n_embd=16, n_head=2, n_layer=1, vocab_size=32, use_cache=False)
    config.attn_pdrop = config.resid_pdrop = config.embd_pdrop = 0
    model, ids, searches = transformers.GPT2LMHeadModel(config).train(), torch.arange(6)[None], []
    search = masking_utils.find_packed_sequence_indices

    def counted(positions):
        searches.append(positions.tolist())
        return search(positions)

    calls = [{}, {"position_ids": ids % 3}]
    expected = [model(ids, **each).logits for each in calls]
    monkeypatch.setattr(masking_utils, "find_packed_sequence_indices", counted)
    with UndoLog() as undo:
        skip_needless_search(model, undo)
        torch.testing.assert_close([model(ids, **each).logits for each in calls], expected, rtol=0, atol=0)
        assert masking_utils.find_packed_sequence_indices is counted
    assert searches == [[[0, 1, 2, 0, 1, 2]]]
