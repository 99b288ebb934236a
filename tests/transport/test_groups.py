"""Our connections beside torch's process groups, on real ranks."""

import re

import group_cases
import launch
import pytest
import ranks
import surviving_rank


@pytest.fixture(scope="module")
def results():
    return ranks.run_cases("torchrun", 4, group_cases, timeout=90)


@pytest.mark.parametrize("case", ranks.case_names(group_cases))
def test_groups(results, case):
    results.check(case)


@pytest.mark.parametrize("notices", [False, True])
@pytest.mark.parametrize("signal", ["SIGKILL", "SIGSTOP"])
def test_destroying_a_group_does_not_hang_on_a_lost_peer(signal, notices, tmp_path):
    def start(rank):
        arguments = [surviving_rank.__file__, tmp_path / "store", rank, signal, notices]
        return launch.Job([*launch.python(), *arguments], {"GLOO_SOCKET_IFNAME": "lo"})

    with start(0) as survivor, start(1):
        assert survivor.wait(90) == 0, survivor.output()
        seconds, left = re.fullmatch(r"took (\S+) s, left (\S+)\n", survivor.output()).groups()
    assert float(seconds) < 10
    assert int(left) <= 0 or signal == "SIGSTOP"
