"""High-latency links: the pin, the route that follows, and a resume on the same route."""

import json
import logging
import sys
from unittest import mock

import internals
import launch
import pytest
import saves
import torch
from inprocess import on_ranks
from small_training import SHAPES, Rank, assert_close, assert_same, replicas, slope, target

from hvd_sparse import DisagreementError, parse_spec
from hvd_sparse.allreduce.splits import Entry
from hvd_sparse.reducer import buckets, link
from hvd_sparse.reducer.autotune import LevelSearch
from hvd_sparse.reducer.link import Link
from hvd_sparse.reducer.metrics import Sample
from hvd_sparse.transport import tcp_connections

LONG, NARROW = "40ms,100mbit", "40ms,10kbit"
FOUR = {"hosts": "abcd"}


def plain_sgd(weights):
    return torch.optim.SGD(weights, lr=1.0)


def train(steps, spec="sign", hosts="abcd", **options):
    def work(transport):
        options.update(compression=spec, warmup_steps=0, momentum="keep")
        return Rank(transport, plain_sgd, slope, **options).train(steps)

    return replicas(work, hosts=hosts)


@pytest.fixture
def pin(monkeypatch):
    return lambda text: monkeypatch.setenv("HVD_SPARSE_LINK", text)


@pytest.mark.parametrize("text", ["40ms,100mbit", " 40 MS, 100 Mbit/s", '"40.0ms 0.1gbit"'])
def test_a_pin_as_people_type_it(pin, text):
    pin(text)
    assert link._pinned(link.read_pin()) == Link(0.04, 12.5e6)


@pytest.mark.parametrize(
    "text", ["long", "40ms", "40,100", "0ms,1gbit", "40ms,100MB", "4,5ms,1gbit"]
)
def test_a_bad_pin_is_named_before_the_first_step(pin, text):
    pin(text)
    with pytest.raises(ValueError, match=r"HVD_SPARSE_LINK=.* such as 40ms,100mbit"):
        train(0)


def test_the_figures_that_are_printed_pin_the_same_link(pin):
    for measured in (link._rounded(0.04123, 11.87e6), link._rounded(0.3217, 1.3e9)):
        pin(str(measured))
        assert link._pinned(link.read_pin()) == measured


def test_ranks_with_different_pins_are_named():
    with (
        internals.use_link_pins("short", ""),
        pytest.raises(DisagreementError, match="HVD_SPARSE_LINK"),
    ):
        train(1, hosts="ab")


@pytest.mark.parametrize("spec", ["sign", "extreme"])
@pytest.mark.parametrize("hosts", ["abcd", "aabbc"])
def test_a_small_payload_skips_the_owners_and_loses_nothing(pin, spec, hosts):
    usual = train(3, spec, hosts).optimizer.stats()
    pin(LONG)

    def work(transport):
        options = {"compression": spec, "warmup_steps": 0, "momentum": "keep"}
        replica = Rank(transport, plain_sgd, slope, **options).train(3)
        stats.append(replica.optimizer.stats())
        replica.optimizer.set_compression("none")
        return replica.train(1)

    stats = []
    trained = replicas(work, hosts=hosts)
    sums = 3 if spec == "extreme" else 1
    assert stats[0].collectives == usual.collectives - 3 * sums
    for name in SHAPES:
        total = sum(target(name, step, rank) for step in range(4) for rank in range(len(hosts)))
        expected = Rank(None).model[name] - total / len(hosts)
        torch.testing.assert_close(trained.model[name], expected, rtol=0, atol=1e-4)


def test_where_bytes_decide_the_route_and_so_the_bits_are_those_of_a_short_link(pin):
    usual = train(3)
    pin(NARROW)
    assert_same(train(3), usual)
    pin(LONG)
    with pytest.raises(AssertionError):
        assert_close(train(3), usual)


def test_dgc_keeps_its_owners_since_each_of_its_ranks_is_a_node(pin):
    usual = train(2, "dgc:0.01", "aabb").optimizer.stats()
    pin(NARROW)
    assert train(2, "dgc:0.01", "aabb").optimizer.stats().bytes_sent == usual.bytes_sent


def test_without_a_mesh_a_long_link_works_and_says_what_it_costs(pin, caplog):
    pin(LONG)
    expected = train(3)
    with (
        mock.patch.object(tcp_connections, "_call", return_value=None),
        caplog.at_level(logging.WARNING),
    ):
        assert_same(train(3), expected)
    assert caplog.text.count("several round trips") == 1


@pytest.mark.parametrize("before", [None, Link(0.04, 12.5e6)], ids=["short", "long"])
def test_a_run_resumes_on_the_route_that_it_had(tmp_path, pin, before):
    def run(transport, resumes):
        replica = Rank(transport, plain_sgd, slope, compression="sign", warmup_steps=0)
        if resumes:
            replica.model.load_state_dict(torch.load(tmp_path / "model"))
            replica.optimizer.load_feedback(tmp_path)
            replica.steps = 2
        else:
            replica.train(2).optimizer.save_feedback(tmp_path)
            if transport.rank == 0:
                torch.save(replica.model.state_dict(), tmp_path / "model")
        return replica.train(2)

    later = tmp_path / "later"
    with internals.use_measured_link(before):
        unbroken = replicas(lambda transport: run(transport, False), **FOUR)
    with internals.use_measured_link(None if before else Link(0.04, 12.5e6)):
        assert_same(replicas(lambda transport: run(transport, True), **FOUR), unbroken)
        on_ranks(lambda transport: run(transport, True).optimizer.save_feedback(later), "abc")
        assert (saves.read_index(later)["settings"]["link"] == {"ranks": 3}) == bool(before)
        on_four = replicas(lambda transport: run(transport, True), **FOUR).optimizer
        assert (internals.latency_s(on_four) == 0) == bool(before)  # auto goes by the link as it is
        pin(LONG)  # a pin comes before a save
        with pytest.raises(AssertionError):
            assert_same(replicas(lambda transport: run(transport, True), **FOUR), unbroken)


def sized(*values):
    return [[Entry(f"t{i}", count, parse_spec("none"))] for i, count in enumerate(values)]


def test_only_as_many_of_the_last_buckets_skip_their_owners_as_half_a_round_trip_pays_for():
    found = Link(0.04, 12e6)  # 240,000 bytes a phase, and four nodes send 1.5 payloads more
    assert buckets.count_without_owners(sized(9, 20_000, 20_000, 19_000), 4, found) == 2
    assert buckets.count_without_owners(sized(9, 41_000), 4, found) == 0
    assert buckets.count_without_owners(sized(9, 9), 4, None) == 0


def test_buckets_that_would_each_pay_round_trips_are_joined_until_their_bytes_cost_more():
    plain = sized(300_000, 300_000, 200_000, 100_000, 1000)
    templates = {bucket[0].name: torch.empty(0) for bucket in plain}
    serial = Link(0.04, 12e6, is_serial=True)  # 240,000 values a phase
    assert [len(bucket) for bucket in buckets.join(plain, templates, serial)] == [1, 4]
    assert buckets.join(plain, templates, Link(0.04, 12e6)) == plain
    assert buckets.join(plain, templates, None) == plain


def test_auto_takes_no_stronger_level_against_a_wait_that_is_the_round_trip():
    shares = [1, 0.5, 0.26, 0.13, 0.035]
    latency = Sample(compute=0.1, codec=0.005, wait=0.021, transit=0.022, overlap=0.001)
    assert LevelSearch(3, shares).choose(latency, highest=4) == 4
    assert LevelSearch(3, shares, latency_s=0.02).choose(latency, highest=4) <= 3
    narrow = latency._replace(wait=0.2, transit=0.2)
    assert LevelSearch(3, shares, latency_s=0.02).choose(narrow, highest=4) == 4


def test_auto_switches_alike_on_all_ranks_over_a_mesh(pin):
    pin(LONG)
    with mock.patch.object(LevelSearch, "choose", autospec=True) as choose:
        choose.side_effect = lambda search, *_: setattr(search, "level", 1)
        trained = train(12, "auto", "ab")
    assert trained.optimizer.stats().methods == ("bf16",)


@pytest.mark.parametrize("rtt", ["40ms", pytest.param(None, marks=pytest.mark.extra)])
def test_ranks_on_hosts_measure_their_link_and_only_a_long_one_takes_the_mesh(tmp_path, rtt):
    launch.require_hosts()
    options = ["--hosts", 3, "--rate", "20mbit", *(["--rtt", rtt] if rtt else [])]
    script = launch.TESTS / "reducer" / "long_link_job.py"
    done = launch.run([launch.ON_HOSTS, *options, sys.executable, script, tmp_path / "found"])
    assert done.returncode == 0, done.stdout
    found = json.loads((tmp_path / "found").read_text())
    if rtt is None:
        assert found == {"link": None, "collectives": 3, "through_horovod": 3}
    else:  # A busy machine can make a link look only longer and narrower than it is.
        assert found["link"]["round_trip_s"] >= 0.04
        assert 0 < found["link"]["bytes_per_s"] < 2 * 20e6 / 8
        assert (found["collectives"], found["through_horovod"]) == (2, 0)
