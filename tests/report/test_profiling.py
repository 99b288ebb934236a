"""`stats()`, the trace and its report."""

import gc
import itertools
import json
import re
import resource
import time
from collections import defaultdict
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import internals
import pytest
import saves
import small_training
import torch
from inprocess import on_ranks
from small_training import Rank

import hvd_sparse.torch as hvd
from hvd_sparse import LoadBalancingBatchSampler, cli
from hvd_sparse.reducer import trace
from hvd_sparse.reducer.stages import STAGES
from hvd_sparse.report.reading import read_folder
from hvd_sparse.report.summary import Summary
from hvd_sparse.report.verdict import verdict

HOSTILE = '<script>alert("x")</script>[bold]\x1b[2J\u202e&amp;{0}'
PAUSE_S = 0.03
LOCAL = "Try local_steps=4"


def test_stats_count_what_the_exchange_did(tmp_path):
    def work(transport):
        rank = Rank(transport, compression={"body": "topk:0.01", "*": "none"}, groups=3).train(4)
        stats = rank.optimizer.stats()
        rank.optimizer.save_feedback(tmp_path)
        pieces = saves.read_pieces(tmp_path, transport.rank)["body"]
        return stats, torch.cat([piece.values for piece in pieces]).norm()

    (stats, residual), _, _ = on_ranks(work, hosts="aaa")
    assert (stats.steps, stats.collectives) == (4, 4 * (1 + 3 * 2))
    assert sorted(stats.methods) == ["none", "none", "topk:0.01"]
    assert stats.residual_norm == pytest.approx(float(residual), rel=1e-4)
    assert min(stats.encode_seconds, stats.wait_seconds, stats.decode_seconds) > 0
    flat = stats.flat()
    assert (flat["hvd_sparse/bytes_sent"], flat["hvd_sparse/buckets/none"]) == (stats.bytes_sent, 2)
    assert all(re.fullmatch(r"[\w./]+", key) and type(n) in (int, float) for key, n in flat.items())


def test_stages_show_in_the_torch_profiler():
    def work(transport):
        rank = Rank(transport).train(1)
        if transport.rank:
            return rank.train(1)
        with torch.profiler.profile() as profile:
            rank.train(1)
        return {event.name for event in profile.events()}

    assert {f"hvd_sparse::{stage}" for stage in ("encode", "wait", "decode")} <= on_ranks(work)[0]


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """Rank 1 pauses before each backward pass, and both pause before each step."""

    def work(transport):
        model = small_training.make_model()
        names = {"body": f"{HOSTILE}.weight", "head": "head.weight", "bias": "head.bias"}
        plain = small_training.sgd(list(model.values()))
        named = [(names[name], parameter) for name, parameter in model.items()]
        optimizer = hvd.DistributedOptimizer(plain, named, process_set=transport, warmup_steps=3)
        for step in range(6):
            time.sleep(3 * PAUSE_S * transport.rank)
            optimizer.zero_grad()
            small_training.bowl(model, step, transport.rank).backward()
            optimizer.synchronize()
            time.sleep(PAUSE_S)
            with optimizer.skip_synchronize():
                optimizer.step()
        return optimizer.stats()

    folder = tmp_path_factory.mktemp("trace") / "a new folder"
    with mock.patch.dict("os.environ", HVD_SPARSE_TRACE=str(folder)):
        return folder, on_ranks(work)


def test_the_stages_fill_each_step_and_agree_with_stats(traced):
    folder, stats = traced
    (traces,), remarks = read_folder(folder)
    assert ([trace.rank for trace in traces], remarks) == ([0, 1], [])
    for own, totals in zip(traces, stats, strict=True):
        assert [step.number for step in own.steps] == list(range(6))
        for step in own.steps:
            assert sum(step.stages.values()) == pytest.approx(step.total, abs=1e-9)
            assert step.stages["script"] >= PAUSE_S - 1e-5
            assert step.stages["forward"] >= 3 * PAUSE_S * own.rank - 1e-5
        waited = sum(step.stages["wait"] for step in own.steps)
        assert waited == pytest.approx(totals.wait_seconds, abs=1e-4)
        assert sum(step.bytes_sent for step in own.steps) == totals.bytes_sent
        for stage in STAGES:
            by_layer = sum(seconds[stage] for seconds in own.layers.values())
            assert by_layer == pytest.approx(sum(step.stages[stage] for step in own.steps[1:]))


def test_the_verdict_names_the_saving_the_slowest_rank_and_a_remedy(traced):
    (traces,), _ = read_folder(traced[0])
    for own in traces:  # times of our own making, since this machine's are not to be relied on
        for step in own.steps:
            step.stages = {
                **dict.fromkeys(STAGES, 0.0),
                "forward": 1 + own.rank,
                "wait": 1 - own.rank,
            }
            step.total = 2
    found = verdict(Summary(traces))
    assert re.search(r"quant:4 sent .* 7\.2 times fewer.* and a dense one 2000", found["Saved"])
    assert re.match(r"Rank 1 on .* 1000\.0 ms more .* in forward", found["Slowest rank"])
    assert found["Try next"].startswith("The others wait for the slowest rank")
    for step in (step for own in traces for step in own.steps):
        step.stages.update(forward=1, wait=1)
        step.exchange = step.bytes_sent / traces[0].steps[-1].bytes_sent
    assert 'Try compression="balanced", or staleness=1' in verdict(Summary(traces))["Try next"]


def advice_with(folder, target, plan_facts, wait_s):
    """For a step of 1 s that sends 1 MB. Without facts, the plan is an earlier release's."""
    for path in folder.glob("rank-*.json"):
        content = json.loads(path.read_text())
        content["otherData"]["host"] = path.name
        for event in content["traceEvents"]:
            if event["name"] == "plan":
                event["args"].pop("link", None)
                event["args"].update(plan_facts)
        (target / path.name).write_text(json.dumps(content))
    (traces,), _ = read_folder(target)
    for step in (step for own in traces for step in own.steps):
        step.stages = {**dict.fromkeys(STAGES, 0.0), "backward": 1 - wait_s, "wait": wait_s}
        step.total = 1
        step.bytes_sent = 1e6
    return verdict(Summary(traces))["Try next"]


def long_link(bytes_per_s):
    return {"link": {"round_trip_s": 0.2, "bytes_per_s": bytes_per_s}}


@pytest.mark.parametrize(
    ("facts", "wait_s", "cause", "remedy"),
    [
        (long_link(1e8), 0.11, "Round trips cause", f"{LOCAL}, or staleness=1, or a larger batch"),
        (long_link(2e6), 0.11, "Round trips cause", f"{LOCAL}, or staleness=1"),  # Bytes hide.
        (
            {**long_link(1e8), "local_steps": 4},
            0.06,
            "at least 50.0 ms",
            "Try staleness=1, or a larger batch",
        ),
        (
            {**long_link(2e6), "local_steps": 4},
            0.15,
            "Bytes cause",
            '"balanced", or staleness=1, or a larger',
        ),
        (long_link(1e6), 0.6, "Bytes cause", 'Try compression="balanced"'),
        (
            {**long_link(1e8), "staleness": 1},
            0.1,
            "Round trips cause",
            f"{LOCAL}, or a larger batch",
        ),
        ({**long_link(1e6), "staleness": 1}, 0.1, "Bytes cause", 'Try compression="balanced"'),
        ({"link": None}, 0.11, "The link has low latency", 'Try compression="balanced"'),
        ({}, 0.11, "Bytes or round trips may cause", "Try staleness=1"),
    ],
)
def test_the_advice_follows_the_cause_of_the_wait(traced, tmp_path, facts, wait_s, cause, remedy):
    advice = advice_with(traced[0], tmp_path, facts, wait_s)
    assert cause in advice
    assert remedy in advice
    assert ("compression=" in advice) == ("Bytes cause" in advice)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.texts.append(text)


def test_the_report_keeps_names_as_text_and_needs_no_other_file(traced, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert cli.main(["report", str(traced[0])]) == 0
    shown = HOSTILE.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")
    printed, page = capsys.readouterr().out, Page((traced[0] / "report.html").read_text())
    assert shown in printed
    assert shown in page.texts
    assert "first step" in printed
    assert "svg" in page.tags
    assert not {"script", "link", "img"} & page.tags
    assert not {"src", "href"} & page.attributes


def test_the_report_starts_with_its_verdict_and_tells_of_the_warmup(traced, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    assert cli.main(["report", str(traced[0])]) == 0
    lines = capsys.readouterr().out.splitlines()
    topics = [line.partition(":")[0] for line in lines]
    assert topics[:5] == ["Optimizer 0", "Saved", "Warm-up", "Slowest rank", "Try next"]
    assert "Steps 0 to 2 were dense because of the warm-up, which took 88% of" in lines[2]
    assert topics[-2 - len(STAGES) : -2] == list(STAGES)


def test_a_trace_of_the_first_release_opens(tmp_path, capsys, monkeypatch):
    """The writer of commit b1c7a53 made these files, from invented times."""
    monkeypatch.setenv("COLUMNS", "1000")
    folder = Path(__file__).with_name("format-1")
    assert cli.main(["report", str(folder), "--out", str(tmp_path / "page.html")]) == 0
    printed = capsys.readouterr().out
    assert "Steps 0 to 1 were dense probably because of the warm-up" in printed
    assert 'Bytes cause the wait. Try compression="extreme"' in printed
    assert "Left out" not in printed


def test_a_trace_shows_whether_the_job_has_the_sampler(traced, tmp_path, monkeypatch):
    def work(transport):
        rank = Rank(transport)
        sampler = LoadBalancingBatchSampler(range(2), 2, rank.optimizer)
        for _ in sampler:
            sampler.weigh(1.0)
            rank.train(1)

    monkeypatch.setenv("HVD_SPARSE_TRACE", str(tmp_path))
    on_ranks(work)
    found = [read_folder(folder)[0][0][0].has_sampler for folder in (tmp_path, traced[0])]
    assert found == [True, False]


def test_tracks_follow_perfettos_rules(traced):
    """Id 0 is its idle thread's, no two processes share a thread's id, and slices must nest."""
    paths = traced[0].glob("*.json")
    events = [event for path in paths for event in json.loads(path.read_text())["traceEvents"]]
    tracks = {(event["pid"], event["tid"]) for event in events}
    assert all(0 < number < 2**31 for track in tracks for number in track)
    assert len({thread for _, thread in tracks}) == len(tracks) >= 4
    assert {(e["pid"], e["tid"]) for e in events if e["name"] == "thread_name"} == tracks
    open_until = defaultdict(list)
    slices = (event for event in events if event["ph"] == "X")
    for event in sorted(slices, key=lambda event: (event["ts"], -event["dur"])):
        ends = open_until[event["tid"]]
        ends[:] = [end for end in ends if end > event["ts"]] + [event["ts"] + event["dur"]]
        assert ends == sorted(ends, reverse=True)


def test_damaged_and_old_files_are_left_out_with_a_remark(traced, tmp_path, capsys):
    assert cli.main(["report", str(tmp_path)]) == 1
    assert "holds no trace. Run the job with HVD_SPARSE_TRACE=" in capsys.readouterr().err
    first, second = (path.read_text() for path in sorted(traced[0].glob("*.json")))
    old = json.loads(second)
    for event in old["traceEvents"]:
        event["ts"] = 1
    damaged = [second[:999], "[]", second.replace('"version": 1', '"version": 2'), json.dumps(old)]
    for index, text in enumerate([first, *damaged]):
        (tmp_path / f"rank-{index}.json").write_text(text)
    (traces,), remarks = read_folder(tmp_path)
    assert (len(traces), len(remarks)) == (1, 4)
    assert "upgrade hvd_sparse" in remarks[2]
    assert "1 trace of an earlier job" in remarks[3]
    assert cli.main(["report", str(tmp_path)]) == 0


def test_the_trace_is_bounded_and_whole_after_every_step(tmp_path, monkeypatch):
    monkeypatch.setenv("HVD_SPARSE_TRACE", str(tmp_path))
    monkeypatch.setattr(trace, "MAX_BYTES", 10_000)

    def work(transport):
        rank, sizes = Rank(transport), []
        for _ in range(12):
            rank.train(1)
            text = (tmp_path / f"rank-0000{transport.rank}.optimizer-0.json").read_text()
            assert json.loads(text)["traceEvents"]
            sizes.append(len(text))
        assert sizes[0] < sizes[-2] == sizes[-1] <= 10_000
        assert internals.trace_spans(rank.optimizer) == []

    with pytest.warns(UserWarning, match="The trace ends here.* reached its limit"):
        on_ranks(work)
    (traces,), remarks = read_folder(tmp_path)
    last = min(own.steps[-1].number for own in traces)
    assert remarks == [f"The size limit ended 2 traces, the first after step {last}."]


def test_a_long_warmup_leaves_room_for_the_method(tmp_path, monkeypatch):
    monkeypatch.setenv("HVD_SPARSE_TRACE", str(tmp_path))
    monkeypatch.setattr(trace, "MAX_BYTES", 30_000)
    small_training.train(33, warmup_steps=30)
    (traces,), _ = read_folder(tmp_path)
    assert [step.number for step in traces[0].steps if not step.is_warmup] == [30, 31, 32]
    assert all(sum(s.stages.values()) == pytest.approx(s.total) for s in traces[0].steps)
    assert verdict(Summary(traces))["Saved"].startswith("quant:4 sent")


def test_a_file_that_was_cut_off_keeps_its_whole_steps(traced, tmp_path):
    text = (traced[0] / "rank-00000.optimizer-0.json").read_text()
    whole = read_folder(traced[0])[0][0][0].steps
    starts = [found.start() for found in re.finditer('{"name":"step"', text)]
    for size in range(starts[1], len(text) - 4, 41):
        (tmp_path / "rank-0.json").write_text(text[:size])
        ((cut,),), remarks = read_folder(tmp_path)
        assert cut.steps == whole[: len(cut.steps)]
        assert len(cut.steps) >= sum(start <= size for start in starts[1:])
        last = cut.steps[-1].number
        assert remarks == [f"A cut in the file ended 1 trace, the first after step {last}."]


def test_a_full_disk_leaves_a_file_that_perfetto_can_open(tmp_path, monkeypatch):
    monkeypatch.setenv("HVD_SPARSE_TRACE", str(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(UserWarning, match="The trace ends here.*too large"):  # noqa: PT031
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        try:
            small_training.train(12)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    events = json.loads((tmp_path / "rank-00000.optimizer-0.json").read_text())["traceEvents"]
    assert sum(event["name"] == "step" for event in events) > 1


def test_jobs_in_one_folder_stay_apart_until_a_later_one_replaces_them(tmp_path, monkeypatch):
    def start(compression):
        def work(transport):
            transport.process = f"{compression} {transport.rank}"
            return Rank(transport, compression=compression).train(2)

        monkeypatch.setattr(trace, "_numbers", defaultdict(itertools.count))  # as in a new process
        return on_ranks(work)

    def found():
        jobs, _ = read_folder(tmp_path)
        return [[(own.compression, len(own.steps)) for own in traces] for traces in jobs]

    monkeypatch.setenv("HVD_SPARSE_TRACE", str(tmp_path))
    running = [*start("quant:8"), *start("fp16")]
    on_ranks(lambda transport: running[transport.rank].train(3) and None)
    # Which job gets a rank's plain name depends on the order in which they start.
    one, other = tmp_path.glob("rank-00001.*")
    texts = one.read_text(), other.read_text()
    other.write_text(texts[0])
    one.write_text(texts[1])
    assert found() == [[("quant:8", 5)] * 2, [("fp16", 2)] * 2]
    running.clear()
    gc.collect()
    start("bf16")
    assert found() == [[("bf16", 2)] * 2]
    assert len(list(tmp_path.iterdir())) == 4


def test_a_trace_that_cannot_be_written_does_not_stop_training(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HVD_SPARSE_TRACE", str(tmp_path / "file" / "folder"))
    with pytest.warns(UserWarning, match="The trace ends here, and training goes on"):
        assert small_training.train(3).optimizer.stats().steps == 3
