"""The device path against the host's kernels. It needs no Horovod.

    python device_cases.py DEVICE CASE...

On `cpu`, set TRITON_INTERPRET=1, and Triton's interpreter runs the kernels.
"""

import contextlib
import os
import sys
import warnings
from unittest import mock

import internals
import numpy as np
import torch
from device_job import CPU, KINDS, Job, assert_same, bits, draw, forbidding_waits, watching_launches

from hvd_sparse import DisagreementError
from hvd_sparse.allreduce import triton_coder
from hvd_sparse.allreduce.feedback import SENDER, Piece
from hvd_sparse.bench.simulated_gpu import SimulatedGpu
from hvd_sparse.codecs.basis import eliminate
from hvd_sparse.devices import device_of
from hvd_sparse.transport.work import Waiter, advance_all

KERNEL_SPECS = ["none", "fp16", "bf16", "quant:2", "quant:4", "quant:8", "sign", "topk:0.01"]
NARROW_TOPK_SPECS = [f"topk:0.05,bits={bits}" for bits in (1, 2, 4, 8, 16)]
TORCH_SPECS = ["dither:4", "blocktopk:0.1,bits=4", "randomk:0.1", "dgc:0.01", "sign,nesterov=0.9"]
PHASES = ("collect", "scatter", "gather", "share")


def compare(device, tensors, hosts, kinds=(0, 0), spoil=None, launches=True, **options):
    job = Job(device, tensors, hosts, **options)
    reference = Job(CPU, tensors, hosts, triton=False, **options)
    with watching_launches(device) as launched:
        for kind in kinds:
            inputs = reference.inputs(kind)
            is_spoiled = spoil is not None and reference.steps == 1
            if is_spoiled:
                spoil(inputs)
            found = job.step([[tensor.to(device) for tensor in own] for own in inputs])
            assert_same(found, reference.step(inputs), tensors)
            assert found[0][0] != is_spoiled or kind == len(KINDS) - 1
            if (
                is_spoiled
            ):  # the bad value is in the result or in a residual, and has spread nowhere
                held = [*found[0][1], *(part for _, _, unsent in found for part in unsent)]
                assert sum(int((~part.isfinite()).sum()) for part in held) == 1
            for name, sent in () if is_spoiled else reference.sent.items():
                assert torch.equal(job.sent[name].cpu(), sent), name
    assert bool(launched) == launches


def compare_on_any_values(device, specs):
    """In several cases, so that a GPU's kernels compile side by side."""
    length = 4096 - 125 if device == CPU else 100_003  # the interpreter is slow
    tensors = [(spec, (length,), torch.float32) for spec in specs]
    compare(device, tensors, "a", kinds=range(len(KINDS)), rehearses=device != CPU)


def case_dense_kernels_equal_the_reference_on_any_values(device):
    compare_on_any_values(device, KERNEL_SPECS[:-1])


def case_topk_equals_the_reference_on_any_values(device):
    compare_on_any_values(device, KERNEL_SPECS[-1:] + NARROW_TOPK_SPECS[:2])


def case_topk_of_more_bits_equals_the_reference_on_any_values(device):
    compare_on_any_values(device, NARROW_TOPK_SPECS[2:])


def case_kernels_equal_the_reference_at_any_length_and_density(device):
    specs = ["bf16", "quant:2", "quant:4,decay=0.9", "sign", "topk:0.01", "topk:0.3", "topk:1"]
    specs += ["topk:0.3,bits=2", "topk:1,bits=4"]
    tensors = [(spec, (length,), torch.float32) for spec in specs for length in (0, 1, 129, 4095)]
    compare(device, tensors, "a", rehearses=device != CPU)


def case_kernels_read_and_write_every_type(device):
    dtypes = (torch.float16, torch.bfloat16, torch.float64)
    tensors = [(spec, (300,), dtype) for spec in ("none", "quant:8") for dtype in dtypes]
    compare(device, tensors, "a", kinds=(0, 6, 7))


def case_every_route_sends_the_same_bytes(device):
    tensors = [(spec, (4100,), torch.float32) for spec in ("quant:4", "topk:0.01,decay=0.9")]
    for hosts, steps in (("aa", 1), ("aaa", 2), ("aab", 2), ("aabbcc", 1)):
        compare(device, [*tensors, ("none", (7,), torch.float32)], hosts, kinds=[0] * steps)


def case_inf_and_nan_stay_in_the_residuals(device):
    tensors = [(spec, (200,), torch.float32) for spec in ("sign", "topk:0.1,bits=4", "none")]
    for index, value in ((0, np.inf), (1, np.nan), (2, -np.inf)):

        def spoil(inputs, index=index, value=value):
            inputs[-1][index][150] = value

        compare(device, tensors, "aaa", kinds=(0, 0, 0), spoil=spoil)


def case_other_methods_use_torch_code(device):
    tensors = [(spec, (5000,), torch.float32) for spec in TORCH_SPECS]
    compare(device, tensors, "aaa", launches=False)


def case_a_kernel_that_fails_gives_way_to_torch_code_with_one_warning(device):
    launch = device_of(device).launch

    def fail(kernel, programs, *arguments, **constants):
        if {constants.get("reads"), constants.get("writes")} & {"sign", None}:
            raise RuntimeError("no such instruction")
        launch(kernel, programs, *arguments, **constants)

    with (
        mock.patch.dict(triton_coder._compiled, clear=True),
        mock.patch.object(device_of(device), "launch", fail),
        warnings.catch_warnings(record=True) as warned,
    ):
        warnings.simplefilter("always")
        compare(device, [(spec, (200,), torch.float32) for spec in ("quant:4", "sign")], "aab")
        case_lowrank_is_alike_on_all_ranks_and_loses_nothing(device)
    (warning,) = [str(found.message) for found in warned if "hvd_sparse" in str(found.message)]
    assert "no such instruction" in warning


def case_a_phase_is_one_kernel(device):
    for rider in ("none", "quant:4"):
        job = Job(device, [(spec, (200,), torch.float32) for spec in (rider, "sign", rider)], "a")
        with watching_launches(device) as launched:
            job.step(job.inputs())
        assert len(launched) == len(job.sent) + 1 == 5


def case_a_bad_header_is_named_at_the_end_and_reaches_every_rank(device):
    with SimulatedGpu(device) if device == CPU else contextlib.nullcontext():
        spoil_headers(device)


def spoil_headers(device):
    faults = {0: "not an hvd_sparse message", 2: "wire format", 7: "is at step", 8: "other codecs"}
    for (place, fault), phase in zip(faults.items(), PHASES, strict=True):
        job = Job(device, [("sign", (9,), torch.float32)], "aabbcc")
        send = job.transports[0].alltoall

        def spoil(name, sent, *splits, send=send, place=place, phase=phase):
            sent[place] += 128 * name.endswith(phase)
            return send(name, sent, *splits)

        job.transports[0].alltoall = spoil
        job.start(job.inputs())
        errors = []
        for transport, exchange in zip(job.transports, job.exchanges, strict=True):
            try:
                Waiter(transport, 120, 0).wait(exchange.work, exchange.names)
                exchange.write([torch.empty(9, device=device)], 1.0)()
            except DisagreementError as error:
                errors.append(str(error))
        assert "rank 0 " in errors[0], errors
        assert fault in errors[0], errors
        assert len(errors) == {"gather": 2, "share": 1}.get(phase, 6), (phase, errors)


def case_the_elimination_kernel_equals_the_torch_code(device):
    for rank in (2, 7, 33):
        rows = (100 * draw((2, rank, 50), rank)).round().double()
        systems = torch.cat([rows @ rows.mT, torch.eye(rank).expand(2, -1, -1)], 2)
        with watching_launches(device) as launched:
            triton_coder.eliminate_on(device_of(device), found := systems.to(device, copy=True))
        eliminate(systems)
        assert launched
        assert torch.equal(found.cpu(), systems)


def case_residuals_are_scaled_on_the_device_with_and_without_triton(device):
    for triton in "10":
        held = {name: draw((size,), size) for name, size in (("a", 70_001), ("b", 5), ("c", 9))}
        residuals = internals.residuals_holding(
            {n: [Piece(SENDER, 0, v.to(device, copy=True))] for n, v in held.items()}
        )
        with mock.patch.dict(os.environ, HVD_SPARSE_TRITON=triton):
            residuals.scale_on_device(torch.tensor([1, 0.25], device=device), ("b", "a"))
            residuals.scale_on_device(torch.tensor(2.0, device=device), None)
        for name, factor in (("a", 0.5), ("b", 2), ("c", 2)):
            assert bits(residuals.pieces()[name][0].values) == bits(held[name] * factor)


def case_lowrank_is_alike_on_all_ranks_and_loses_nothing(device):
    """What a rank sends may round as its BLAS likes, so there are no reference bits."""
    job = Job(device, [("lowrank:4,bits=4", (64, 80), torch.float32)], "aaa")
    balance = torch.zeros(64 * 80, dtype=torch.float64)
    for _ in range(3):
        found = job.step(inputs := job.inputs())
        assert len({bits(outputs[0]) for _, outputs, _ in found}) == 1
        balance += (sum(own[0] for own in inputs) - 3 * found[0][1][0]).cpu().view(-1)
    assert (balance - sum(unsent[0] for _, _, unsent in found)).abs().max() < 1e-4


def case_nothing_waits_for_the_device(device):
    """On `meta`, which has no values, any look at one raises."""
    for specs in (KERNEL_SPECS, TORCH_SPECS, ["extreme", "none"]):
        tensors = [(spec, (96, 80), torch.float32) for spec in specs]
        for hosts in ("aa", "aaa", "aabbc"):
            with forbidding_waits(device):
                job = Job(device, tensors, hosts)  # the end of a warm-up builds buckets in a hook
            inputs = job.inputs()
            with forbidding_waits(device):
                job.start(inputs)
                while advance_all():
                    pass
            assert any(name.endswith(".gather") for name, _ in job.sent)
            if device.type == "meta":
                assert all(exchange.work.has_ended for exchange in job.exchanges)
                assert {exchange.work.result() for exchange in job.exchanges} == {""}
            else:
                assert all(is_finite for is_finite, _, _ in job.finish())


def churn(job, reference):
    """Inputs are made late on one stream and freed at once, while another fills what is free."""
    is_cuda = job.device.type == "cuda"

    def on_a_new_stream():
        return torch.cuda.stream(torch.cuda.Stream()) if is_cuda else contextlib.nullcontext()

    def scribble():
        return [
            torch.full((2**n,), 255, dtype=torch.uint8, device=job.device) for n in range(4, 18)
        ]

    for _ in range(20 if is_cuda else 1):
        with on_a_new_stream():
            inputs = job.inputs()
            if is_cuda:
                torch.cuda._sleep(20_000_000)
            job.start([[tensor * 1 for tensor in own] for own in inputs])
            del inputs
            while scribble() and advance_all():
                with on_a_new_stream():
                    scribble()
        scribble()
        assert_same(job.finish(), reference.step(reference.inputs()), job.tensors)


CHURNED = [(spec, (9000,), torch.float32) for spec in ("quant:4", "topk:0.01", "none")]


def case_buffers_survive_allocator_churn_on_side_streams(device):
    churn(Job(device, CHURNED, "aaa"), Job(CPU, CHURNED, "aaa", triton=False))


def case_one_rank_through_horovods_collectives(device):
    """NCCL refuses two ranks on one GPU, so a lone one goes through every phase."""
    import hvd_sparse.torch as hvd
    from hvd_sparse.transport.horovod import transport_of

    hvd.init()
    job = Job(device, CHURNED, "a", [transport_of(hvd.global_process_set)])
    churn(job, Job(CPU, CHURNED, "a", triton=False))
    assert set(job.sent) == {(f"x.0.{phase}", 0) for phase in PHASES}
    job.start(job.inputs())
    sys.modules[__name__].left_in_flight = job


def case_exit_frees_nothing(device):
    """Whoever runs this looks for the word."""

    class Witness:
        def __del__(self, write=os.write):
            write(1, b"freed\n")

    job = Job(
        device, [("sign", (9000,), torch.float32), ("extreme", (96, 80), torch.float32)], "aaa"
    )
    job.start(job.inputs())
    if device != CPU:  # where it may be freed
        job.exchanges[0].witness = Witness()
    sys.modules[__name__].left_at_exit = job


def names():
    return [name.removeprefix("case_") for name in globals() if name.startswith("case_")]


if __name__ == "__main__":
    torch.set_num_threads(1)
    np.seterr(all="ignore")  # for the interpreter
    for case in sys.argv[2:]:
        globals()[f"case_{case}"](torch.device(sys.argv[1]))
        print("passed", case, flush=True)
