"""Tests of the tests' own tools: a bad case fails alone, and a forked Python acts as a real one."""

import signal
import sys

import harness_cases
import launch
import psutil
import pytest
import ranks

FAILURES = {
    "one_rank_fails_while_the_other_waits": "rank 1: (?s:.*)the planted failure",
    "ranks_draw_their_own_numbers": "different bits",
    "ranks_have_their_own_hashes": "different bits",
    "the_fast_rank_crashes": "ended with status .* in this case",
}
CASES = [case for case in ranks.case_names(harness_cases) if "hang" not in case]


def run_cases(launcher, cases, folder, timeout=150, **env):
    """Returns the results, and the number of launches."""
    starts = folder / "starts"
    options = {"cases": cases, "timeout": timeout, "env": {"STARTS": str(starts), **env}}
    results = ranks.run_cases(launcher, 2, harness_cases, **options)
    return results, starts.read_text().split().count("0")


@pytest.mark.parametrize(
    "launcher",
    ["torchrun", *(pytest.param(name, marks=pytest.mark.extra) for name in launch.LAUNCHERS)],
)
def test_a_case_that_fails_or_crashes_costs_one_launch_and_no_other_case(launcher, tmp_path):
    results, launches = run_cases(launcher, CASES, tmp_path)
    for case in CASES:
        if case in FAILURES:
            with pytest.raises(pytest.fail.Exception, match=FAILURES[case]):
                results.check(case)
        else:
            results.check(case)
    assert launches == 1 + len(FAILURES)


@pytest.mark.extra
def test_a_case_that_hangs_shows_where(tmp_path):
    run_cases("mpi", ["after_a_hang"], tmp_path)  # so that the short limit meets a warm server
    results, _ = run_cases("mpi", ["hangs", "after_a_hang"], tmp_path, timeout=15)
    with pytest.raises(pytest.fail.Exception, match=r"hung for 15 s(?s:.*) in case_hangs"):
        results.check("hangs")
    results.check("after_a_hang")


def test_a_job_that_cannot_start_is_launched_once(tmp_path):
    results, launches = run_cases("mpi", CASES, tmp_path, FAILS_TO_START="1")
    assert launches <= 1  # rank 1 can end the job before rank 0 has counted it
    with pytest.raises(pytest.fail.Exception, match="the planted failure"):
        results.check("after_a_crash")


def test_a_bad_exit_fails_the_last_case(tmp_path):
    results, _ = run_cases("mpi", ["after_a_crash", "after_a_hang"], tmp_path, FAILS_TO_END="1")
    results.check("after_a_crash")
    with pytest.raises(pytest.fail.Exception, match="status 5 after this case"):
        results.check("after_a_hang")


@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "os.kill(os.getpid(), 15)"])
def test_a_forked_python_acts_as_a_real_one(ending, tmp_path):
    code = f"""
import atexit, os, sys
atexit.register(print, "at exit")
print(__name__, sys.argv, sys.path[:2], os.getcwd(), os.environ["WORD"], flush=True)
{ending}"""
    real, forked = (
        launch.run([*python, "-c", code, "a b"], env={"WORD": "word"}, cwd=tmp_path)
        for python in ([sys.executable], launch.python())
    )
    assert (forked.returncode, forked.stdout) == (real.returncode, real.stdout)


def test_settings_that_act_at_the_start_get_a_real_python():
    command = [*launch.python(), "-c", "import sys; print('torch' in sys.modules)"]
    assert launch.run(command).stdout == "True\n"
    assert launch.run(command, env={"OMP_NUM_THREADS": "2"}).stdout == "False\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_forked_python_ends_with_its_stand_in(number):
    code = "import os, time; print(os.getpid()); time.sleep(600)"
    with launch.Job([*launch.python(), "-c", code]) as job:
        job.wait_until(lambda: job.output().endswith("\n"), 120)
        job.process.send_signal(number)
        assert job.wait(30) == -number
        job.wait_until(lambda: not psutil.pid_exists(int(job.output())), 30)


def test_a_real_python_freezes_torch_and_keeps_its_collector_on():
    code = "import gc, torch; print(gc.get_freeze_count() > 10_000, gc.isenabled())"
    assert launch.run([sys.executable, "-c", code]).stdout == "True True\n"


def test_no_folder_of_tests_hides_a_package():
    assert not list(launch.TESTS.glob("*/__init__.py"))


def test_the_tools_need_no_horovod():
    code = "import sys; sys.modules['horovod'] = None; import launch, ranks"
    done = launch.run([*launch.python(), "-c", code])
    assert done.returncode == 0, done.stdout
