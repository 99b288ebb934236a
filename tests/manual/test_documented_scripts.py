"""The scripts of the README and the guides as they stand there, and the manual's forms for DDP."""

import re
import shlex

import documented_ddp_cases
import launch
import pytest
import ranks

ROOT = launch.TESTS.parent
README = (ROOT / "README.md").read_text()
RESULT = r"loss ([\d.]+), ([\d.]+) times fewer bytes"


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)[1]


def run_script_of(page, folder, launcher="torchrun", size=2, **options):
    (folder / "train.py").write_text(first_block(page, "python"))
    done = launch.run_ranks(launcher, size, [*launch.python(), "train.py"], cwd=folder, **options)
    assert done.returncode == 0, done.stdout
    assert not re.search(r"hvd_sparse.*Warning", done.stdout), done.stdout
    return done.stdout


def test_the_first_script_prints_what_the_readme_says(tmp_path):
    output = run_script_of("README.md", tmp_path)
    assert re.search("^hvd_sparse on 2 ranks: .*", README, re.M)[0] in output
    printed, promised = (re.search(RESULT, text).groups() for text in (output, README))
    assert list(map(float, printed)) == pytest.approx(list(map(float, promised)), rel=0.03)


@pytest.mark.parametrize(
    ("guide", "options", "fewer_bytes"),
    [
        ("ddp", {}, 13),
        ("horovod", {"launcher": "mpi"}, 7),
        ("sites", {}, 80),
        pytest.param("fsdp2", {"size": 4, "env": {"NODE_SIZE": "2"}}, 6, marks=pytest.mark.extra),
    ],
)
def test_a_guides_script_learns_from_fewer_bytes(guide, options, fewer_bytes, tmp_path):
    output = run_script_of(f"docs/guides/{guide}.md", tmp_path, **options)
    loss, ratio = map(float, re.search(RESULT, output).groups())
    assert loss < 0.4  # It starts at 1.
    assert ratio > fewer_bytes


@pytest.mark.parametrize("guide", ["failures", pytest.param("slurm", marks=pytest.mark.extra)])
def test_a_guides_script_saves_and_resumes(guide, tmp_path):
    assert "saved step 200" in run_script_of(f"docs/guides/{guide}.md", tmp_path)
    assert "saved step" not in run_script_of(f"docs/guides/{guide}.md", tmp_path)


@pytest.mark.extra
def test_the_trainer_fine_tunes_adapters(tmp_path):
    output = run_script_of("docs/guides/frameworks.md", tmp_path, timeout=400)
    assert float(re.search(r"([\d.]+) times fewer bytes", output)[1]) > 50


def test_the_report_reads_the_trace_of_the_ddp_guides_script(tmp_path):
    traced, report = map(shlex.split, first_block("docs/guides/slow.md", "sh").splitlines())
    run_script_of("docs/guides/ddp.md", tmp_path, env=dict([traced[0].split("=")]))
    assert launch.run(report, cwd=tmp_path).returncode == 0
    assert (tmp_path / "trace/report.html").exists()


test_under_ddp = ranks.as_tests("torchrun", 2, documented_ddp_cases)
