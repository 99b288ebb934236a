"""The cases of group_cases.py, on four ranks under torchrun."""

import group_cases
import pytest
import ranks


@pytest.fixture(scope="module")
def results():
    return ranks.run_cases("torchrun", 4, group_cases, timeout=90)


@pytest.mark.parametrize("case", ranks.case_names(group_cases))
def test_groups(results, case):
    results.check(case)
