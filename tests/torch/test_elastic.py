"""`hvd.elastic` under a real elastic `horovodrun`, whose hosts are loopback addresses."""

import importlib
import json
import os

import elastic_worker
import horovod.torch as stock
import launch
import pytest

import hvd_sparse.torch as hvd

# Horovod reaches every address but 127.0.0.1 as `ssh -o OPTION -o OPTION HOST COMMAND`.
LOCAL_SSH = '#!/bin/sh\nshift 5\nexec sh -c "$*"\n'


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("round_", range(int(os.environ.get("HVD_SPARSE_TEST_ROUNDS", "1"))))
@pytest.mark.parametrize("link", ["auto", pytest.param("40ms,100mbit", marks=pytest.mark.extra)])
def test_losing_and_gaining_workers_during_the_warm_up_and_after_it(tmp_path, link, round_):
    elastic_worker.list_hosts(tmp_path, ["localhost", "127.0.0.2", "127.0.0.3"])
    discovery = write_program(tmp_path / "discover", f'#!/bin/sh\ncat "{tmp_path}/hosts"\n')
    write_program(tmp_path / "ssh", LOCAL_SSH)
    options = "-np 3 --min-np 2 --max-np 3 --slots-per-host 1 --network-interface lo"
    command = [
        *launch.python(),
        *(launch.require("horovodrun"), *options.split(), "--gloo-timeout-seconds", 90),
        *("--host-discovery-script", discovery),
        *(*launch.python(), elastic_worker.__file__, tmp_path),
    ]
    path = os.pathsep.join([str(tmp_path), str(launch.BIN), os.environ["PATH"]])
    job = launch.run(command, env={"PATH": path, "HVD_SPARSE_LINK": link}, timeout=400)
    assert job.returncode == 0, job.stdout

    logs = [list(map(json.loads, log.read_text().splitlines())) for log in tmp_path.glob("log-*")]
    spans = sorted((log[0]["step"], log[-1]["step"]) for log in logs)
    assert spans == [(0, 2), (0, 10), (0, 19), (6, 19), (14, 17)], job.stdout
    [veteran] = (log for log in logs if log[0]["step"] == 0 and log[-1]["step"] == 19)
    stretches = [(0, 3, 3), (2, 6, 2), (6, 11, 3), (10, 14, 2), (14, 18, 3), (18, 20, 2)]
    expected = [(step, size) for start, stop, size in stretches for step in range(start, stop)]
    assert [(entry["step"], entry["size"]) for entry in veteran] == expected
    assert len({entry["digest"] for entry in veteran}) == len(veteran)
    for entry in (entry for log in logs for entry in log):
        assert entry in veteran  # with the same bits
        assert entry["compressed"] == [entry["step"] >= elastic_worker.WARMUP_STEPS] * 2, entry


def test_every_name_of_horovods_is_there():
    assert importlib.import_module("hvd_sparse.torch.elastic") is hvd.elastic
    assert sorted(hvd.elastic.__all__) == sorted(stock.elastic.__all__)
    names = {name for name in dir(stock.elastic) if not name.startswith("_")}
    assert names <= set(dir(hvd.elastic))
    replaced = {
        name for name in names if getattr(hvd.elastic, name) != getattr(stock.elastic, name)
    }
    assert replaced == {"TorchState"}
    assert issubclass(hvd.elastic.TorchState, stock.elastic.TorchState)
    with pytest.raises(AttributeError, match=r"hvd_sparse\.torch\.elastic"):
        hvd.elastic.KerasState  # noqa: B018
