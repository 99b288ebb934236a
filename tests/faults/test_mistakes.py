"""Disagreement and misuse get a clear error, and an unknown Horovod one warning."""

import pytest
from exit_checks import assert_clean
from launch import LAUNCHERS
from mistake_scripts import CASES
from scenarios import PATHS, Scenario, for_jobs

JOBS = [
    Scenario("mistake_scripts", "makes_mistakes", launcher, path, ranks=3)
    for launcher, path in zip(LAUNCHERS, PATHS, strict=True)
]
REASONS = {"version": "Horovod is version 0.29.0", "symbols": "Horovod lacks horovod_"}


@for_jobs(JOBS)
@pytest.mark.parametrize("case", ["before_init", *CASES, "after_shutdown"])
def test_the_error_is_clear_and_the_job_goes_on(job, case):
    assert all(case in rank.notes for rank in job.ranks), str(job)


@for_jobs(JOBS)
def test_the_exit_is_clean_after_them_all(job):
    assert_clean(job)


@for_jobs(
    Scenario("mistake_scripts", "meets_unknown_horovod", launcher, options={"stranger": stranger})
    for launcher, stranger in zip(LAUNCHERS, REASONS, strict=True)
)
def test_an_unknown_horovod_takes_the_portable_path_with_one_warning(job):
    assert_clean(job)
    usual, odd = (rank.notes for rank in job.ranks)
    assert (usual["is_native"], usual["warnings"], odd["is_native"]) == (True, [], False)
    (warning,) = odd["warnings"]
    assert f"Python schedule, because {REASONS[job.scenario.options['stranger']]}" in warning
