"""What a decode step asks of CANN. The stand-in computes nothing, so the check against the model is left out."""

from collections import Counter

import pytest
import torch

from runner.optimize.decoding import decoder
from runner.undo import UndoLog
from tests.optimize.decoding.models import left_padded, tiny

ATTENTION = "aclnnFusedInferAttentionScore"


@pytest.mark.parametrize("family", ["mistral", "qwen3_moe"])
def test_a_token_is_one_graph_whose_attention_gets_new_lengths(family, npu, calls, monkeypatch):
    ids, mask = left_padded([9, 3], npu.torch_device)
    monkeypatch.setattr(decoder, "_own_logits", lambda model, batch: (ids, None))
    monkeypatch.setattr(decoder, "_compare", lambda *arguments: None)
    updates, update = [], torch.npu.NPUGraph.update

    def note(graph, cpu_update_input):
        updates.append([each["actual_seq_lengths_kv"] for each in cpu_update_input])
        update(graph, cpu_update_input)

    monkeypatch.setattr(torch.npu.NPUGraph, "update", note)
    with UndoLog() as undo:
        opened = decoder.open_decoder(tiny(family, npu.torch_device, torch.bfloat16), 2, 16, undo)
        assert (opened.path, opened.has_graph, opened.reason) == ("torch_npu", True, None)
        with npu.watch_fallbacks() as on_the_cpu:
            opened.prefill(ids, mask)
            opened._step()
        before = len(calls("kernel"))
        for _ in range(2):
            opened.step(ids[:, -1])
    longest = [5, 5] if family == "mistral" else [10, 11]
    assert updates == [[[longest[0], 4]] * 2, [[longest[1], 5]] * 2]
    assert not on_the_cpu and len(calls("replay")) == 2
    kernels = Counter(name.rstrip("V0123456789") for name, _ in calls("kernel")[before:])
    assert kernels[ATTENTION] == 2 * 2 and not any("Matmul" in name for name in kernels)
