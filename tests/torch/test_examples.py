"""The scripts in examples/, run briefly on two real ranks."""

import re
import shutil
import sys
from pathlib import Path

import launch
import pytest
import torch

EXAMPLES = launch.TESTS.parent / "examples"
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def run_example(name, *arguments):
    job = launch.run_ranks("gloo", 2, [*launch.python(), EXAMPLES / name, *arguments], timeout=280)
    assert job.returncode == 0, job.stdout
    assert "Warning" not in job.stdout
    return "\n".join(re.findall(r"\[0\]<stdout>:(.*)", job.stdout))


def test_the_classifier_learns_from_compressed_gradients():
    if not FASHION_MNIST.is_dir():
        launch.unavailable("dataset-fashion-mnist is not installed")
    output = run_example("fashion_mnist.py", "--epochs=1", "--limit=4000")
    assert float(re.search(r"test accuracy (.*)%", output)[1]) > 55  # chance is 10
    sent, dense = map(float, re.search(r"sent (.*) MB in place of (.*) MB", output).groups())
    assert 0 < sent < dense / 5


def test_the_language_model_learns_and_resumes_exactly(tmp_path):
    script = "language_model.py"
    sizes = ["--steps=18", "--save-every=6", "--width=64", "--context=16", "--batch-size=4"]
    arguments = [EXAMPLES / script, "--checkpoints", tmp_path, *sizes]
    last_line = run_example(script, *arguments).splitlines()[-1]
    assert float(last_line.removeprefix("step 18: loss ")) < 4.5  # chance is 5.5
    _, last = sorted(tmp_path.glob("*/state.pt"))
    expected = torch.load(last)
    last.unlink()  # as if it had been killed between the two halves of that checkpoint
    assert run_example(script, *arguments).splitlines() == ["resuming after step 12", last_line]
    torch.testing.assert_close(torch.load(last)["model"], expected["model"], rtol=0, atol=0)


@pytest.mark.extra
def test_the_sharded_model_learns_and_resumes_on_two_hosts_of_two_ranks(tmp_path):
    def train(hosts, ranks_per_host):
        script = EXAMPLES / "sharded_language_model.py"
        sizes = ["--steps=18", "--save-every=6", "--width=64", "--context=16", "--batch-size=4"]
        layout = ["--launcher=torchrun", "--hosts", hosts, "--ranks-per-host", ranks_per_host]
        command = [sys.executable, script, script, "--checkpoints", tmp_path, *sizes]
        job = launch.run([launch.ON_HOSTS, *layout, *command], timeout=280)
        assert job.returncode == 0, job.stdout
        for folder in sorted(tmp_path.iterdir())[1:]:
            shutil.rmtree(folder)
        return dict(re.findall(r"step (\d+): loss (.*)", job.stdout))

    launch.require_hosts()
    losses = train(2, 2)
    assert float(losses["18"]) < 4.5  # chance is 5.5
    assert train(2, 2) == {step: losses[step] for step in ("12", "18")}
    assert float(train(3, 1)["18"]) == pytest.approx(float(losses["18"]), abs=0.4)
