"""Saves under DDP and FSDP2, on four real ranks."""

import pytest
import ranks
import saving_cases


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("saving"))
    return ranks.run_cases("torchrun", 4, saving_cases, env={"TEST_FOLDER": folder})


@pytest.mark.parametrize("case", ranks.case_names(saving_cases))
def test_on_four_ranks(results, case):
    results.check(case)
