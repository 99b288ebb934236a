"""What can be checked of the GPU path on any machine."""

import sys
from types import SimpleNamespace
from unittest import mock

import device_cases
import launch
import prove
import pytest
import ranks
import torch
import triton_cases

from hvd_sparse import cli
from hvd_sparse.bench.simulated_gpu import Cuda
from hvd_sparse.devices import Gpu
from hvd_sparse.transport.local import make_local_transports
from hvd_sparse.transport.staging import Staged

VERSIONS = ["3.6.0", "3.7.1", "3.9.0"]  # the Makefile's
META_CASES = ["nothing_waits_for_the_device", "exit_frees_nothing"]
INTERPRETED = [case for case in device_cases.names() if case not in META_CASES]
COSTLY = [
    *(case for case in INTERPRETED if case.endswith("on_any_values")),
    "inf_and_nan_stay_in_the_residuals",
    "every_route_sends_the_same_bytes",
    "a_bad_header_is_named_at_the_end_and_reaches_every_rank",
    "buffers_survive_allocator_churn_on_side_streams",
    "kernels_equal_the_reference_at_any_length_and_density",
]


def triton_folder(version):
    folder = launch.TESTS.parent / ".venv" / f"triton-{version}"
    if not folder.is_dir():
        launch.unavailable(f"Triton {version} is missing: make tritons")
    return str(folder)


@pytest.fixture
def interpreting():
    """With PYTHONPATH as it was, the fork server can run the job."""
    return {"TRITON_FOLDER": triton_folder(VERSIONS[1]), "TRITON_INTERPRET": "1"}


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.extra] * (case in COSTLY)) for case in INTERPRETED],
)
def test_in_the_interpreter(interpreting, case):
    command = [*launch.python(), device_cases.__file__, "cpu", case]
    done = launch.run(command, env=interpreting, timeout=400)
    assert done.returncode == 0, done.stdout
    assert f"passed {case}\n" in done.stdout


@pytest.mark.extra
def test_a_rehearsal_of_the_run_on_a_gpu():
    """The parts that no other test here runs, with the oldest Triton."""
    parts = ["2_ranks", "1_ranks", "a_phase_is_one_kernel", "kernel_times", "step_time"]
    command = [sys.executable, launch.TESTS / "gpu" / "prove.py", "cpu", *parts]
    path = f"{triton_folder(VERSIONS[0])}:{launch.TESTS}"
    done = launch.run(command, env={"PYTHONPATH": path}, timeout=500)
    assert done.returncode == 0, done.stdout
    assert "5 of 5 parts passed" in done.stdout
    assert "PowerSGD hook adds" in done.stdout


@pytest.mark.parametrize(("gpus", "places"), [(1, []), (2, ["cuda:0", "cuda:1"])])
def test_two_gpus_get_two_ranks_on_nccl(tmp_path, gpus, places):
    with mock.patch.object(torch.cuda, "device_count", return_value=gpus):
        commands = prove.checks("cuda", tmp_path).get("2_nccl_ranks", [])
    assert [(command[1], command[-1]) for command in commands] == [(p, "nccl") for p in places]


def test_the_device_schedule_on_real_ranks(interpreting):
    results = ranks.run_cases("mpi", 3, triton_cases, env=interpreting)
    for case in ranks.case_names(triton_cases):
        results.check(case)


@pytest.mark.extra
def test_no_value_is_read_and_nothing_is_freed_at_exit_even_without_horovod(tmp_path):
    (tmp_path / "horovod.py").write_text("raise ImportError('hidden')")
    command = [sys.executable, device_cases.__file__, "meta", *META_CASES]
    done = launch.run(command, env={"PYTHONPATH": f"{tmp_path}:{launch.TESTS}"})
    assert done.returncode == 0, done.stdout
    assert done.stdout.split() == ["passed", META_CASES[0], "passed", META_CASES[1]]


@pytest.mark.parametrize(
    ("device", "message"),
    [("gpu", "takes cpu, cuda or cuda:N"), ("cuda:63", "there is no cuda:63")],
)
def test_the_benchmark_explains_a_missing_device(device, message, capsys):
    assert cli.main(["bench", "kernels", "--device", device]) == 1
    assert message in capsys.readouterr().err


def test_ranks_sum_densely_only_where_that_stays_on_the_gpus():
    transports = make_local_transports("aabb")
    assert len({transport.host_for(has_gpu_tensors=True) for transport in transports}) == 4
    for transport in transports:
        transport.has_nccl = True
    assert len({transport.host_for(has_gpu_tensors=True) for transport in transports}) == 2


def test_a_mark_tells_by_the_hosts_clock_when_it_passed():
    gpu = Gpu(torch.device("cuda:0"), Cuda())
    with mock.patch("time.monotonic", side_effect=[1.0, 2.0, 7.0, 8.0]):
        early, late = gpu.mark(), gpu.mark()
        assert early.passed_at == 1.0
        gpu.set_clock(late)
        unseen = gpu.mark()
    early.event.elapsed_time = lambda later: 500.0 * (later is late.event)
    assert (early.passed_at, late.passed_at, unseen.passed_at) == (6.5, 7.0, 8.0)


def test_nvlink_is_read_from_the_driver_and_is_absent_without_one():
    import pynvml

    gpu = Gpu(torch.device("cuda:0"), cuda := Cuda())
    cuda.get_device_properties = lambda where: SimpleNamespace(uuid="b")
    with mock.patch.object(pynvml, "nvmlInit", side_effect=pynvml.NVMLError_LibraryNotFound()):
        assert gpu.nvlink_peers() == ["GPU-b"]
    links = {("b", "c", pynvml.NVML_P2P_CAPS_INDEX_NVLINK): pynvml.NVML_P2P_STATUS_OK}
    with mock.patch.multiple(
        pynvml,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 3,
        nvmlDeviceGetHandleByIndex="abc".__getitem__,
        nvmlDeviceGetHandleByUUID=lambda name: name[-1],
        nvmlDeviceGetUUID="GPU-{}".format,
        nvmlDeviceGetP2PStatus=lambda *asked: links.get(asked, pynvml.NVML_P2P_STATUS_UNKNOWN),
    ):
        assert gpu.nvlink_peers() == ["GPU-b", "GPU-c"]


def test_a_staged_payload_leaves_only_once_it_has_reached_the_host():
    stream, collective = mock.Mock(), mock.Mock()
    copied = stream.record_event()
    enqueue, sent = mock.Mock(return_value=collective), torch.arange(5, dtype=torch.uint8)
    with (
        mock.patch.object(torch, "empty", return_value=torch.zeros_like(sent)),
        mock.patch.object(torch.cuda, "current_stream", return_value=stream),
    ):
        staged = Staged(sent, enqueue)
    copied.query.side_effect = [False, True]
    collective.done.side_effect = [False, True]
    collective.result.return_value = sent + 1
    assert (staged.done(), enqueue.call_count) == (False, 0)
    assert (staged.done(), enqueue.call_count) == (False, 1)
    assert torch.equal(enqueue.call_args.args[0], sent)
    assert staged.done()
    assert torch.equal(staged.result(), sent + 1)
