"""The README's scripts as they stand there, and the manual's forms for real DDP ranks."""

import re

import documented_ddp_cases
import launch
import pytest
import ranks

README = (launch.TESTS.parent / "README.md").read_text()
RESULT = r"loss ([\d.]+), ([\d.]+) times fewer bytes"


@pytest.mark.parametrize(
    ("launcher", "mark"), [("torchrun", "init_process_group"), ("mpi", "hvd.init()")]
)
def test_a_first_script_prints_what_the_readme_says(launcher, mark, tmp_path):
    (script,) = [code for code in re.findall(r"```python\n(.*?)```", README, re.S) if mark in code]
    (tmp_path / "train.py").write_text(script)
    done = launch.run_ranks(launcher, 2, [*launch.python(), tmp_path / "train.py"])
    assert done.returncode == 0, done.stdout
    assert re.search("^hvd_sparse on 2 ranks: .*", README, re.M)[0] in done.stdout
    printed, promised = (re.search(RESULT, text).groups() for text in (done.stdout, README))
    assert list(map(float, printed)) == pytest.approx(list(map(float, promised)), rel=0.03)


test_under_ddp = ranks.as_tests("torchrun", 2, documented_ddp_cases)
