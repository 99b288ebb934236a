"""`hvd-sparse bench quality`, on runs of a few steps."""

import json
from itertools import islice

import launch
import pytest
import torch

from hvd_sparse import cli
from hvd_sparse.bench import diloco
from hvd_sparse.bench.quality import runs, teams
from hvd_sparse.toolkit.workloads import models, tasks


@pytest.fixture(scope="module")
def cnn():
    if not tasks.IMAGES.is_dir():
        launch.unavailable("Debian's dataset-fashion-mnist is not installed")
    return tasks.make_task("cnn")


@pytest.fixture(autouse=True)
def _keep_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def weights_after(method, task, ranks, steps):
    with teams.assemble(method, task, 1, ranks, steps) as team:
        for batch in islice(task.batches(1), steps):
            team.step(batch, 0.01)
    return torch.cat([weight.detach().flatten() for weight in team.model.parameters()])


def test_the_dense_baseline_is_what_ranks_with_uneven_shares_compute(cnn):
    dense, start = weights_after("dense", cnn, 3, 3), weights_after("dense", cnn, 3, 0)
    assert (weights_after("none", cnn, 3, 3) - dense).norm() < 1e-3 * (dense - start).norm()


def test_the_control_has_the_momentum_that_the_recipe_applies(cnn, monkeypatch):
    monkeypatch.setattr(teams, "CONTROLS_PRESET", "topk:1")  # a recipe, and no loss
    control, dense = weights_after("control", cnn, 2, 4), weights_after("dense", cnn, 2, 4)
    assert (weights_after("topk:1", cnn, 2, 4) - control).norm() < 0.01 * (dense - control).norm()


def test_diloco_takes_nesterovs_step_along_the_replicas_mean_change():
    replicas = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)]
    for replica in replicas:
        replica.weight.data.zero_()
    peer, (rate, momentum) = diloco.DiLoCo(replicas, 4), diloco.OUTER_SETTINGS[4]
    for _ in range(4):
        replicas[1].weight.data += 0.5
        peer.step()
    assert [r.weight.item() for r in replicas] == pytest.approx([rate * (1 + momentum)] * 2)


def test_a_spike_on_one_rank_does_not_hang_a_study_of_local_steps(cnn):
    with teams.assemble("balanced+local4", cnn, 1, 2, 5) as team:
        for step, batch in enumerate(islice(cnn.batches(1), 5)):
            batch = batch.float()
            batch[: len(batch) // 2, 1:] *= 1000 if step == 3 else 1
            _, byte_share = team.step(batch, 0.001)
            assert (byte_share > 0) == (step == 3)


@pytest.mark.extra
def test_extreme_learns_on_a_hundredth_of_the_bytes(cnn, monkeypatch):
    monkeypatch.setattr(cnn, "batch_size", 32)
    result = runs.train(runs.Run("cnn", "extreme", 1, 2, 110), cnn, lambda: None)
    assert result.accuracy > 70
    assert result.steady_ratio == pytest.approx(98.6, abs=0.1)  # with the small tensors
    assert 7 < 1 / result.byte_shares[0] < 7.53


@pytest.mark.extra
def test_distilgpt2_is_the_hubs_model_with_fewer_tokens_to_choose_from(monkeypatch):
    from transformers import AutoModelForCausalLM

    excerpts = [text[:20_000] for text in models.load_text()]  # All of it takes long to tokenize.
    monkeypatch.setattr(models, "load_text", lambda: excerpts)
    task = tasks.make_task("distilgpt2")
    passages = next(models.batches(task._training, task.batch_size, task.context, seed=1))
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(task.model_name)(passages[:, :-1]).logits
        logits[:, :, task._labels < 0] = -torch.inf
        labels = passages[:, 1:].where(task._labels[passages[:, 1:]] >= 0, -100)
        expected = torch.nn.functional.cross_entropy(logits.mT, labels)
        torch.testing.assert_close(task.make_model(1)(next(task.batches(1))), expected)


@pytest.mark.extra
def test_resnet18s_pretrained_features_tell_clothes_apart(cnn):
    task = tasks.make_task("resnet18")
    model, examples = task.make_model(1), cnn._test[:300]
    model.fc = torch.nn.Identity()
    with torch.no_grad():
        features = torch.nn.functional.normalize(model.logits(examples))
    nearest = (features @ features.T).fill_diagonal_(-1).argmax(1)
    assert (examples[nearest, 0] == examples[:, 0]).double().mean() > 0.5


def test_a_study_plots_and_resumes(tmp_path, capsys):
    words = ["bench", "quality", "--workloads", "lstm", "--seeds", "5", "--ranks", "2"]
    words += ["--steps", "6", "--out", str(tmp_path), "--methods", "powersgd", "safe"]
    assert cli.main(words) == 0
    table = capsys.readouterr().out
    assert " 7.2 " in next(line for line in table.splitlines() if "safe" in line)
    assert (tmp_path / "lstm.png").read_bytes().startswith(b"\x89PNG")

    damaged, *kept = sorted(tmp_path.glob("*.json"))
    score, stamps = json.loads(damaged.read_text())["loss"], [p.stat().st_mtime_ns for p in kept]
    damaged.write_text('{"score"')
    assert cli.main(words) == 0
    assert capsys.readouterr().out == table
    assert json.loads(damaged.read_text())["loss"] == score
    assert [path.stat().st_mtime_ns for path in kept] == stamps
    assert len(kept) == 2


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        (["--workloads", "cnn", "--data", "nowhere"], "Give --data a folder"),
        (["--workloads", "lstm", "--ranks", "65"], "between 2 and 64"),
    ],
)
def test_bad_options_name_the_remedy(words, remedy, tmp_path, capsys):
    assert cli.main(["bench", "quality", "--out", str(tmp_path), *words]) == 1
    assert remedy in capsys.readouterr().err
