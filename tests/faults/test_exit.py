"""The exit status is the script's own, nothing is printed, and nothing is left."""

from itertools import product

from exit_checks import STATUSES, assert_clean
from launch import LAUNCHERS
from scenarios import PATHS, Scenario, for_jobs, for_jobs_in_turns

SIGNALS = ["SIGINT", "SIGTERM"]


def exiting(function, launcher, path="native", **options):
    return Scenario("exit_scripts", function, launcher, path, options)


def under_both(function, turn=0, **options):
    """The paths take turns. `make soak` runs each ending on both."""
    return [
        exiting(function, launcher, PATHS[(turn + index) % 2], **options)
        for index, launcher in enumerate(LAUNCHERS)
    ]


@for_jobs_in_turns(
    under_both("ends", shuts_down, ending=ending, shuts_down=shuts_down, work="in_flight")
    for shuts_down, ending in product([False, True], STATUSES)
    if not (ending == "SIGTERM" and shuts_down)  # it runs no `finally`
)
def test_with_work_in_flight_and_handles_kept_or_dropped(job):
    assert_clean(job, job.scenario.options["ending"])


@for_jobs(
    exiting("ends", launcher, ending="normal", shuts_down=shuts_down, work="idle")
    for launcher, shuts_down in product(LAUNCHERS, [False, True])
)
def test_with_nothing_in_flight(job):
    assert_clean(job, job.scenario.options["ending"])


@for_jobs(
    scenario
    for turn, ending in enumerate(SIGNALS)
    for scenario in under_both("ends", turn, ending=ending, shuts_down=False, work="looping")
)
def test_a_signal_in_the_midst_of_training(job):
    assert_clean(job, job.scenario.options["ending"])


@for_jobs(
    [
        *under_both("restarts", library="ours"),
        *(exiting("restarts", launcher, library="horovod") for launcher in LAUNCHERS),
    ]
)
def test_after_shutdown_and_a_new_init(job):
    assert_clean(job, "exit3")


@for_jobs(
    Scenario("ddp_scripts", "ends", "ddp", options={**options, "ending": ending})
    for ending in SIGNALS
    for options in [{"shuts_down": False, "work": "looping"}]
)
def test_a_signal_under_ddp(job):
    assert_clean(job, job.scenario.options["ending"])


@for_jobs([exiting("restarts_ended_mpi", "mpi")])
def test_an_init_that_mpi_would_abort_raises(job):
    assert_clean(job)


@for_jobs(under_both("inits_twice"))
def test_a_redundant_init_changes_nothing(job):
    assert_clean(job)


@for_jobs(exiting("with_mpi4py", "mpi", ending=ending) for ending in ["exit3", "exception"])
def test_when_mpi4py_owns_mpi(job):
    assert_clean(job, job.scenario.options["ending"])


@for_jobs(exiting("counts_threads", launcher) for launcher in LAUNCHERS)
def test_no_thread_of_ours_runs_or_outlives_shutdown(job):
    assert_clean(job)


@for_jobs([exiting("reduces_in_exit_handler", "mpi")])
def test_the_scripts_exit_handlers_can_still_reduce(job):
    assert_clean(job)
    assert [rank.notes["steps"] for rank in job.ranks] == [3, 3]


@for_jobs(under_both("waits_in_daemon_thread"))
def test_while_a_daemon_thread_waits(job):
    assert_clean(job, "exit3")


@for_jobs(
    (exiting("loads_data", launcher, start_method="fork") for launcher in LAUNCHERS),
    extra=(exiting("loads_data", launcher, start_method="spawn") for launcher in LAUNCHERS),
)
def test_with_data_loader_workers(job):
    assert_clean(job)
    assert job.ranks[0].notes["children"]


@for_jobs(exiting("forks", launcher) for launcher in LAUNCHERS)
def test_a_forked_childs_exit_leaves_the_job_alone(job):
    assert_clean(job)


@for_jobs(
    [exiting("spawns", "mpi", ending="normal")], extra=[exiting("spawns", "gloo", ending="exit3")]
)
def test_under_torch_multiprocessing_spawn(job):
    assert_clean(job, job.scenario.options["ending"])
