"""`hvd_sparse.ddp.compress` on real ranks, under torchrun."""

import ddp_cases
import node_cases
import pytest
import ranks


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("ddp"))
    return ranks.run_cases("torchrun", 2, ddp_cases, env={"TEST_FOLDER": folder})


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("nodes"))
    return ranks.run_cases("torchrun", 4, node_cases, env={"TEST_FOLDER": folder})


@pytest.mark.parametrize("case", ranks.case_names(ddp_cases))
def test_on_two_ranks(two_ranks, case):
    two_ranks.check(case)


@pytest.mark.parametrize("case", ranks.case_names(node_cases))
def test_on_four_ranks(four_ranks, case):
    four_ranks.check(case)
