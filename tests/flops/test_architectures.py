import random

import pytest

from tests.flops.architectures import MODEL_TYPES, survey

# Each of these once counted wrong: plain-product attention, dense experts, skipped experts and a learned bias.
KNOWN_HARD = ["gemma2", "gpt_oss", "bloom", "llama4_text", "zaya", "inkling_text"]


@pytest.mark.parametrize("model_type", [each for each in KNOWN_HARD if each in MODEL_TYPES])
def test_every_back_end_counts_the_same(model_type):
    assert survey(model_type).problem is None


def test_a_sample_of_all_architectures_counts_the_same_or_is_refused():
    surveys = [survey(model_type) for model_type in random.Random(0).sample(MODEL_TYPES, 12)]
    counted = [each for each in surveys if each.counts]
    assert [(each.model_type, each.problem) for each in counted if each.problem] == []
    assert len(counted) >= 10
