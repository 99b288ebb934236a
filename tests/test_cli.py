"""The `hvd-sparse` command: its verbs, its help and its errors."""

import sys
import types

import pytest
from launch import python, run

from hvd_sparse import cli
from hvd_sparse.version import VERSION

WITHOUT_HOROVOD = """
import runpy, sys
sys.modules["horovod"] = None
runpy.run_module("hvd_sparse", run_name="__main__")
"""


def verb_paths():
    for name, verb in cli.VERBS.items():
        yield from (
            [[name, sub] for sub in verb.verbs] if isinstance(verb, cli.Group) else [[name]]
        )


@pytest.fixture
def stand_in_verb(monkeypatch):
    module = types.ModuleType("stand_in_verb")
    module.add_arguments = lambda parser: parser.add_argument("--steps", type=int)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    verbs = {"bench": cli.Group({"step": cli.Verb(module.__name__, "a verb")}, "a group")}
    monkeypatch.setattr(cli, "VERBS", {**verbs, "other": cli.Verb("never_imported", "another")})
    return module


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--help", "install-horovod"),
        ("--version", f"hvd-sparse {VERSION}"),
        ("bench --help", "kernels"),
        ("install-horovod --help", "--source"),
    ],
)
def test_works_without_horovod(arguments, expected):
    result = run([sys.executable, "-c", WITHOUT_HOROVOD, *arguments.split()])
    assert result.returncode == 0, result.stdout
    assert expected in result.stdout


def test_a_horovod_demo_without_horovod_names_the_remedy():
    result = run([*python(), "-c", WITHOUT_HOROVOD, "demo", "--launcher", "mpi"])
    assert result.returncode == 1
    assert "hvd-sparse install-horovod" in result.stdout
    assert "Traceback" not in result.stdout


@pytest.mark.parametrize("words", list(verb_paths()), ids=" ".join)
def test_every_verb_has_help(words, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main([*words, "--help"])
    assert stop.value.code == 0
    assert f"usage: hvd-sparse {' '.join(words)}" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", ["", "bench", "train", "install-horovod --jobs 0"])
def test_misuse_prints_the_usage(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(arguments.split())
    assert stop.value.code == 2
    assert "usage: hvd-sparse" in capsys.readouterr().err


def test_a_verb_gets_its_arguments_and_sets_the_status(stand_in_verb):
    stand_in_verb.run = lambda args: args.steps
    assert cli.main(["bench", "step", "--steps", "7"]) == 7


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (ValueError("bad [spec]"), 1, "hvd-sparse: error: bad [spec]\n"),
        (ImportError("no Horovod"), 1, "hvd-sparse: error: no Horovod\n"),
        (KeyboardInterrupt(), 130, "hvd-sparse: interrupted\n"),
    ],
)
def test_expected_errors_are_one_line(stand_in_verb, capsys, error, status, message):
    def fail(args):
        raise error

    stand_in_verb.run = fail
    assert cli.main(["bench", "step"]) == status
    assert capsys.readouterr().err == message


def test_a_bug_keeps_its_traceback(stand_in_verb):
    stand_in_verb.run = lambda args: 1 // 0
    with pytest.raises(ZeroDivisionError):
        cli.main(["bench", "step"])
