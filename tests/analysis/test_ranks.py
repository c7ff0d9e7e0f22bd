"""Finding the rank that the others wait for."""

import pytest

from runner.analysis.answers import derive
from runner.analysis.ranks import rank_findings, straggler_of
from runner.report.rank_tables import ranks_table
from runner.results.merge import merge_ranks
from runner.results.records import Rank
from runner.results.result import result_from_json


def rank_record(**split):
    case = {"name": "a", "status": "ok", "role": "measured", "seconds": {"median": 10, "samples": [10]}}
    return result_from_json({"status": "ok", "cases": [{**case, "profile": {"split": split}}]})


@pytest.mark.parametrize(("slow", "advice"), [({"matmul": 9}, "kernels"), ({"matmul": 6, "idle": 3}, "data loader")])
def test_the_straggler_is_the_rank_that_waits_least(slow, advice):
    waiting = rank_record(matmul=6, communication=4)
    result = merge_ranks([waiting, rank_record(**slow, communication=1), waiting])
    derive(result)
    (case,) = result.cases
    (finding,) = rank_findings(case)
    assert (finding.cause, finding.where, finding.seconds) == ("straggler", "rank 1", pytest.approx(3))
    assert advice in finding.advice
    assert ranks_table(case).rows[0][0].text == "1, the straggler"


def test_even_ranks_and_ranks_with_no_profile_have_no_straggler():
    even = [Rank(number, 10, split={"matmul": own, "communication": 10 - own}) for number, own in enumerate((6, 6.4))]
    assert straggler_of(even) is None
    assert straggler_of([Rank(0, 10), Rank(1, 20)]) is None
