"""Writes the report's verdict: what the figures mean, and what to try next."""

from hvd_sparse.report.reading import LongLink, RankTrace, Step
from hvd_sparse.report.summary import Summary, own_work
from hvd_sparse.report.waits import NOTABLE, Cause, Waits, in_ms

# The preset to suggest after each method. The mildest method comes first.
_NEXT_PRESET = {"none": "safe", "fp16": "safe", "bf16": "safe", "quant:8": "safe"}
_NEXT_PRESET["quant:4"] = "balanced"
_NEXT_PRESET["sign"] = "extreme"
_SPARSE_METHODS = ("topk", "blocktopk", "randomk", "dgc")


def verdict(summary: Summary) -> dict[str, str]:
    """Return findings by topic, about the method that the trace ends with."""
    lead = summary.traces[0]
    waits = Waits(summary.traces, like=lead.steps[-1])
    findings = {
        "Saved": _saved(waits.usual, summary.by_method.get("none"), lead.long_link),
        "Warm-up": _warmup(lead),
        "Slowest rank": _slowest(summary, waits.by_rank),
        "Try next": _advice(lead, waits),
    }
    return {topic: finding for topic, finding in findings.items() if finding}


def _codec(step: Step) -> float:
    return step.stages["encode"] + step.stages["decode"]


def _methods(step: Step) -> list[str]:
    """Return the step's methods without their options, such as `decay=0.9`."""
    return [method.partition(",")[0] for method in step.method.split(" + ")]


def _dense_exchange(step: Step, link: LongLink | None) -> float:
    """Estimate a dense exchange's time. Without the link's bandwidth, it is an upper bound."""
    if link:
        return step.exchange + (step.dense_bytes - step.bytes_sent) / link.bytes_per_s
    return step.exchange * step.dense_bytes / step.bytes_sent


def _saved(step: Step, dense: Step | None, link: LongLink | None) -> str:
    if not step.bytes_sent:
        return "Nothing: no gradient crossed the network."
    sent = f"{step.bytes_sent / 1e6:.{2 if step.bytes_sent >= 1e4 else 4}f} MB a step"
    if step.method == "none":
        return f"Nothing by compression: the gradients were not compressed, and took {sent}."
    saved = (
        f"{step.method} sent {sent} in place of {step.dense_bytes / 1e6:.2f} MB,"
        f" {step.dense_bytes / step.bytes_sent:.1f} times fewer, for {in_ms(_codec(step))} of"
        " encoding and decoding."
    )
    if dense is not None and dense.bytes_sent:  # local steps send nothing before their first plan
        return f"{saved} Its step took {in_ms(step.total)}, and a dense one {in_ms(dense.total)}."
    return (
        f"{saved} The exchange took {in_ms(step.exchange)}. At that bandwidth a dense one would"
        f" take up to {in_ms(_dense_exchange(step, link))}, which is an estimate: the trace has no"
        " dense step."
    )


def _warmup(lead: RankTrace) -> str:
    steps = [step for step in lead.steps if step.is_warmup]
    if not steps:
        return ""
    first = steps[0].number
    last = steps[-1].number
    which = f"Step {first} was" if first == last else f"Steps {first} to {last} were"
    how = "dense" if steps[-1].method == "none" else f"sent as {steps[-1].method}"
    reason = "probably because" if lead.warmup_steps is None else "because"
    found = f"{which} {how} {reason} of the warm-up"
    if lead.steps[-1].is_warmup:
        start = "" if lead.warmup_steps is None else f", which begins at step {lead.warmup_steps}"
        return f"{found}. The trace has no step of {lead.compression} itself{start}."
    sent = sum(step.bytes_sent for step in lead.steps)
    share = sum(step.bytes_sent for step in steps) / sent if sent else 0.0
    return (
        f"{found}, which took {share:.0%} of the traced bytes. The verdict is on the later steps."
    )


def _slowest(summary: Summary, by_rank: list[Step]) -> str:
    trace, step = max(zip(summary.traces, by_rank, strict=True), key=lambda p: own_work(p[1]))
    work = in_ms(own_work(step))
    found = f"Rank {trace.rank} on {trace.host}, with {work} of its own work a step"
    if len(by_rank) == 1:
        return f"{found}. No other rank's trace is here."
    stage = max(
        (name for name in step.stages if name != "wait"),
        key=lambda name: step.stages[name] - min(other.stages[name] for other in by_rank),
    )
    lag_s = own_work(step) - min(map(own_work, by_rank))
    return f"{found}: {in_ms(lag_s)} more than the fastest, most of it in {stage}."


def _against_slow_ranks(lead: RankTrace, waits: Waits) -> str:
    if not waits.has_steady_straggler():
        return (
            "The ranks wait for each other, which no method can fix, and none is behind at every"
            " step. Look for uneven samples, stalls in data loading, and logging or checkpoints."
        )
    found = (
        "The others wait for the slowest rank, which no method can fix. Look at its data loading,"
        " its share of the work, and what else runs on its host."
    )
    if lead.has_sampler:
        return f"{found} The batch sampler has not evened it out: see its shares and max_share."
    if lead.local_steps > 1:  # The sampler does not work with local steps.
        return found
    return f"{found} It is always behind, so try hvd_sparse.LoadBalancingBatchSampler."


def _next_preset(step: Step) -> str | None:
    """Return the preset after the step's strongest method. Small tensors may use a milder one."""
    methods = _methods(step)
    if not _NEXT_PRESET.keys() >= set(methods):
        return None
    return _NEXT_PRESET[max(methods, key=list(_NEXT_PRESET).index)]


def _against_the_link(lead: RankTrace, waits: Waits) -> str:
    cause, evidence = waits.diagnose_link()
    is_local = lead.local_steps > 1
    ideas = [] if lead.staleness else ["staleness=1"]
    ideas.append("a larger batch or gradient accumulation")
    afterword = " `hvd-sparse doctor` tells whether the job is on the fastest network."
    if cause is Cause.ROUND_TRIPS:
        found = "Round trips cause the wait, and a lossier method does not shorten them."
        afterword = ""
        if not is_local:
            ideas.insert(0, "local_steps=4" + " in place of the sampler" * lead.has_sampler)
    elif cause is Cause.BYTES:
        found = "Bytes cause the wait."
        if preset := _next_preset(waits.usual):
            ideas.insert(0, f'compression="{preset}"')
    else:
        found = "Bytes or round trips may cause the wait. A trace with warmup_steps=10 tells which."
        if waits.usual.method == "none":
            found = 'Bytes or round trips may cause the wait. compression="auto" measures which.'
    return f"{evidence} {found} Try {', or '.join(ideas)}, and compare the loss.{afterword}"


def _advice(lead: RankTrace, waits: Waits) -> str:
    step = waits.usual
    notable_s = NOTABLE * step.total
    is_compressed = step.bytes_sent and step.method != "none"
    has_slow_ranks = waits.for_ranks_s > 2 * notable_s
    advice = [_against_slow_ranks(lead, waits)] if has_slow_ranks else []
    if lead.steps[-1].is_warmup:
        return " ".join([*advice, "Trace past the warm-up before you change the method."])
    if waits.for_link_s > notable_s:
        share = waits.for_link_s / step.total
        advice.append(f"Even the slowest rank waits {share:.0%} of a step for the exchange.")
        if has_slow_ranks and waits.for_ranks_s > waits.for_link_s:
            advice.append("Waiting for slower ranks costs more, so even them out first.")
        else:
            advice.append(_against_the_link(lead, waits))
    elif is_compressed and _dense_exchange(step, lead.long_link) < step.total / 2:
        advice.append('The link could hide a milder method. Try compression="auto".')
    is_sparse = any(method.startswith(_SPARSE_METHODS) for method in _methods(step))
    if is_sparse and step.stages["update"] > 2 * notable_s:
        advice.append("The optimizer's step is slow. Those in hvd_sparse.optim skip unsent values.")
    return " ".join(advice) or "Nothing: the exchange is hidden, so computation sets the step time."
