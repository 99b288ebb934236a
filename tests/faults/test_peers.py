"""A peer that fails makes the others raise in time, name it, and end."""

import re
from itertools import product

from exit_checks import assert_clean
from launch import LAUNCHERS
from peer_scripts import TIMEOUT_S
from rank_tools import USERS
from scenarios import PATHS, Scenario, for_jobs, for_jobs_in_turns

SLACK_S = 5
ABORTED_BY_PEER = -61 % 256  # PMIX_ERR_LOST_CONNECTION, once MPI_Abort has ended mpirun
FAULTS = ["killed", "frozen", "exited", "cut_off"]
CONTEXT = re.compile(
    r"On rank (\d), at step (\d+), the exchange of (w|weight|bias|bias, weight|weight, bias)"
    r" \(phase: (status allreduce|scatter|gather|allreduce)\)"
)


def facing(function, launcher, path="native", ranks=2, **options):
    on_hosts = options.get("fault") == "cut_off"
    return Scenario("peer_scripts", function, launcher, path, options, ranks, on_hosts)


def everywhere(function, turn=0, **options):
    """Each user under each launcher. The paths alternate, so that each meets all of those."""
    return [
        facing(function, launcher, PATHS[(turn + row + column) % 2], **options, user=user)
        for (row, launcher), (column, user) in product(enumerate(LAUNCHERS), enumerate(USERS))
    ]


def assert_survivors_raise(job):
    *survivors, victim = job.ranks
    struck_at = job.struck_at or victim.notes["left_at"]
    for index, rank in enumerate(survivors):
        assert "HorovodInternalError" in rank.notes["kinds"], str(job)
        assert rank.notes["raised_at"] - struck_at < TIMEOUT_S + SLACK_S, str(job)
        context = CONTEXT.match(rank.notes["error"])
        assert context, str(job)
        assert context.group(1, 2) == (str(index), str(rank.notes["step"])), str(job)
        assert rank.notes["error"] in rank.output, str(job)
    statuses = {rank.status for rank in survivors}
    if job.scenario.options.get("owns_mpi"):  # the first to abort may end the others
        statuses.discard(ABORTED_BY_PEER)
    assert statuses == {1}, str(job)
    assert job.leftovers == [], str(job)


@for_jobs_in_turns(
    [job for job in everywhere("loses_peer", turn, fault=fault) if job.launcher == launcher]
    for launcher in LAUNCHERS
    for turn, fault in enumerate(FAULTS)
)
def test_the_survivor_raises_in_time_and_ends(job):
    assert_survivors_raise(job)
    assert re.search(r": rank 1 (is frozen|has died|has exited)", job.ranks[0].notes["error"])


@for_jobs(
    [
        facing("loses_peer", "mpi", ranks=3, fault="killed", user="optimizer", owns_mpi=True),
        facing("loses_peer", "gloo", ranks=3, fault="killed", user="op"),
        facing("loses_peer", "gloo", ranks=3, fault="frozen", user="optimizer"),
    ]
)
def test_among_three_ranks_on_a_host_the_missing_one_is_named(job):
    assert_survivors_raise(job)
    seen = {"killed": "ended", "frozen": "stopped"}[job.scenario.options["fault"]]
    for rank in job.ranks[:2]:
        assert re.search(rf"Seen {seen} on this host: ranks? (\d, )?2\.", rank.notes["error"])


@for_jobs(
    facing("never_comes", launcher, user=user)
    for launcher, user in zip(LAUNCHERS, USERS, strict=True)
)
def test_a_peer_that_misses_the_first_exchange(job):
    rank = job.ranks[0]
    assert rank.status == 1, str(job)
    assert rank.notes["kinds"][0] == "StallError", str(job)
    assert CONTEXT.match(rank.notes["error"]).group(2, 4) == ("0", "status allreduce")


@for_jobs(facing("ends_while_peer_is_frozen", launcher, ending="exit3") for launcher in LAUNCHERS)
def test_the_exit_gives_up_on_a_frozen_peer_and_keeps_its_status(job):
    assert job.ranks[0].status == 3, str(job)
    assert "This rank goes on without it" in job.ranks[0].output


@for_jobs([facing("ends_while_peer_is_frozen", "mpi", ending="SIGINT"), facing("joins", "gloo")])
def test_ctrl_c_interrupts_shutdown_and_join(job):
    assert (job.ranks[0].status, job.ranks[0].output) == (0, ""), str(job)


@for_jobs(facing("holds_the_gil_as_peer_leaves", launcher) for launcher in LAUNCHERS)
def test_a_peers_exit_cannot_deadlock_an_enqueue(job):
    assert_clean(job)


@for_jobs(everywhere("is_late"))
def test_a_wait_goes_on_after_ctrl_c_and_after_a_timeout(job):
    assert_clean(job)


@for_jobs(
    facing("runs_out_of_memory", launcher, starved=starved)
    for launcher, starved in product(LAUNCHERS, [[0, 1], [1]])
)
def test_out_of_memory_on_horovods_thread_fails_that_op(job):
    assert [rank.status for rank in job.ranks] == [0, 0], str(job)
    for starved in job.scenario.options["starved"]:
        error = job.ranks[starved].notes["error"]
        assert error.endswith("large (phase: gather) failed: out of memory"), str(job)
