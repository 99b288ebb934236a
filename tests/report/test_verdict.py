"""The report's advice, on traces whose causes are known because the tests make them up."""

import pytest

from hvd_sparse.report.reading import RankTrace, Step
from hvd_sparse.report.summary import Summary
from hvd_sparse.report.verdict import verdict

STEPS = 40
SAMPLER = "try hvd_sparse.LoadBalancingBatchSampler"


def judge(
    work_s=lambda rank, step: 0.1,
    latency_s=0.0,
    bytes_per_s=1e12,
    sent=1e6,
    method="quant:4",
    warmup=("none", 0),
    **facts,
):
    """Three ranks on a short link. A step waits for the last of them, and then for the exchange."""
    traces = []
    for rank in range(3):
        known = {"compression": method, "has_short_link": True, "warmup_steps": warmup[1], **facts}
        traces.append(trace := RankTrace(rank, 0, f"host {rank}", 0.0, **known))
        for number in range(STEPS):
            is_warmup = number < warmup[1]
            name, size = (warmup[0], 7 * sent) if is_warmup else (method, sent)
            exchange_s = latency_s + size / bytes_per_s
            total_s = max(work_s(peer, number) for peer in range(3)) + exchange_s
            wait_s = total_s - work_s(rank, number)
            step = Step(number, total_s, size, 7 * sent, wait_s, name, is_warmup=is_warmup)
            step.stages.update(forward=work_s(rank, number), wait=wait_s)
            trace.steps.append(step)
    return verdict(Summary(traces))


def slow(*ranks):
    """They take turns at being the very last."""
    return lambda rank, step: 0.2 + 0.001 * (step % 3 == rank) if rank in ranks else 0.1


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"bytes_per_s": 1e8, "warmup": ("none", 10)}, "Bytes cause"),
        ({"latency_s": 0.01, "warmup": ("none", 10)}, "Round trips cause"),
        ({"latency_s": 0.01, "warmup": ("quant:4", 10), "method": "sign"}, "Round trips cause"),
        ({"bytes_per_s": 1e8}, "Bytes or round trips"),
        ({"latency_s": 0.01}, "Bytes or round trips"),
        ({"latency_s": 0.01, "sent": 2e3}, "Round trips cause"),
        ({"bytes_per_s": 1e10, "sent": 1e8}, "Bytes cause"),
        ({"bytes_per_s": 1e7}, "Bytes cause"),
        ({"bytes_per_s": 2e7, "work_s": slow(1)}, "even them out first"),
    ],
)
def test_only_bytes_call_for_a_lossier_method_and_only_round_trips_for_local_steps(job, cause):
    advice = judge(**job)["Try next"]
    assert cause in advice
    assert ('compression="balanced"' in advice) == (cause == "Bytes cause")
    assert ("local_steps=4" in advice) == (cause == "Round trips cause")


@pytest.mark.parametrize(
    ("method", "preset"),
    [("sign,decay=0.9 + quant:8", "extreme"), ("lowrank:32,bits=4 + quant:8", None)],
)
def test_the_next_preset_is_stronger_than_every_method_in_use(method, preset):
    advice = judge(bytes_per_s=1e7, method=method)["Try next"]
    assert (f'Try compression="{preset}"' if preset else "Try staleness=1") in advice


@pytest.mark.parametrize(
    ("job", "finding"),
    [
        ({"work_s": slow(2)}, SAMPLER),
        ({"work_s": slow(1, 2)}, SAMPLER),
        ({"work_s": slow(2), "has_sampler": True}, "The batch sampler has not evened it out"),
        ({"work_s": slow(2), "local_steps": 4}, "The others wait for the slowest rank"),
        ({"work_s": lambda rank, step: 0.1 + 0.1 * (step % 3 == rank)}, "wait for each other"),
        ({"work_s": lambda rank, step: 0.1 + 5 * ((rank, step) == (0, 9))}, "wait for each other"),
    ],
)
def test_the_sampler_is_for_a_rank_that_is_always_behind(job, finding):
    advice = judge(**job)["Try next"]
    assert finding in advice
    assert (SAMPLER in advice) == (finding == SAMPLER)
    assert "for the exchange" not in advice


def test_the_steps_before_the_sampler_has_settled_do_not_count():
    found = judge(lambda rank, step: 0.1 + 0.1 * rank * (step < 20), has_sampler=True)
    assert "wait" not in found["Try next"]


def test_local_steps_are_judged_over_whole_periods():
    trace = RankTrace(0, 0, "host", 0.0, compression="sign", local_steps=4)
    for number in range(13):
        exchanges = number % 4 == 3
        method = "sign" if number >= 3 else "none"
        trace.steps.append(Step(number, 0.1, 4e6 * exchanges, 400e6 * exchanges, 0.0, method))
    assert "sent 1.00 MB a step in place of 100.00 MB" in verdict(Summary([trace]))["Saved"]


def test_a_trace_that_ends_in_the_warmup_gets_no_advice_on_its_method():
    found = judge(bytes_per_s=1e7, method="sign", warmup=("quant:4", 50))
    assert found["Warm-up"] == (
        "Steps 0 to 39 were sent as quant:4 because of the warm-up. The trace has no step of sign"
        " itself, which begins at step 50."
    )
    assert found["Try next"] == "Trace past the warm-up before you change the method."
    assert "Warm-up" not in judge()
