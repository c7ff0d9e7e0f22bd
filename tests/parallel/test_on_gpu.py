"""One rank of each layout on a GPU, compiled by Inductor."""

import pytest

SIZES = ("workload.config.hidden_size=256", "workload.config.intermediate_size=512", "workload.seq=256")
ONE_OF_8 = ("distributed.one_rank=true", "distributed.ranks=8", "dtype=mixed_bf16", "workload.clip_norm=1")
QUICK = ("compile.check=false", "benchmark.warmup=1", "benchmark.iters=2", "benchmark.metrics=[latency]")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("settings", "dimensions"),
    [
        ("distributed.tensor=2 distributed.context=2 workload.checkpointing=selective", {"tensor", "context"}),
        # The gradients' norm is summed over all ranks. With no replicas, those are the shards.
        ("distributed.expert=4 distributed.replicas=2 workload.model_type=mixtral", {"expert", "replicas", "all"}),
    ],
)
def test_one_rank_takes_compiled_steps(run_here, settings, dimensions):
    outcome = run_here("device=cuda", *SIZES, *ONE_OF_8, *QUICK, *settings.split())
    assert outcome.exit_status == 0, outcome.result["error"]
    assert outcome.result["teardown"]["leaks"] == []
    assert outcome.case["compile"]["compiled"], outcome.case["compile"]["reason"]
    assert {row["dimension"] for row in outcome.case["profile"]["collectives"]} == {"shards", *dimensions}
