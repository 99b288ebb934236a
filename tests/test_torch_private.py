"""Each private name of torch that hvd_sparse/torch_private.py uses, against the installed torch."""

import ast
import ctypes
import multiprocessing
import re
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from hvd_sparse import torch_private as private

TIMEOUT = timedelta(seconds=77)


@pytest.fixture
def group(monkeypatch):
    """The default group of a job of one rank."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=TIMEOUT)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.fixture
def sharded(group):
    return fully_shard(nn.Linear(3, 2), mesh=init_device_mesh("cpu", (1,)))


def only_group(module):
    (found,) = private.fsdp_groups(private.fsdp_state(module))
    return found


def sgd():
    weight = nn.Parameter(torch.ones(2))
    return weight, torch.optim.SGD([weight], lr=0.5)


def test_no_other_file_of_the_library_names_a_private_part_of_torch():
    """Ruff finds private members of objects, but it lets through imports and `torch._foreach`."""
    package = Path(private.__file__).parent
    found = {
        f"{path.relative_to(package)}: {ast.unparse(node)}"
        for path in package.rglob("*.py")
        if path.name != "torch_private.py" and package / "bench" not in path.parents
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom)
        and re.match(r"(from |import )?(torch|dist)\b[\w.]*(\.| import )_[^_]", ast.unparse(node))
    }
    assert not found


def test_library_path():
    assert ctypes.CDLL(private.LIBRARY_PATH).PyInit__C


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("foreach_add_", [[torch.ones(2)]], [4, -3]),
        ("foreach_copy_", [[torch.ones(2)]], [1, 1]),
        ("foreach_lerp_", [[torch.ones(2)], 0.5], [2, -1.5]),
        ("foreach_mul_", [2], [6, -8]),
        ("foreach_zero_", [], [0, 0]),
    ],
)
def test_foreach_in_place(name, arguments, expected):
    tensor = torch.tensor([3.0, -4.0])
    getattr(private, name)([tensor], *arguments)
    assert tensor.tolist() == expected


def test_foreach_norm():
    (norm,) = private.foreach_norm([torch.tensor([3.0, -4.0]).half()], 2, dtype=torch.float32)
    assert (norm.item(), norm.dtype) == (5, torch.float32)


def test_tree_leaves():
    assert private.tree_leaves({"a": [1, (2,)], "b": 3}) == [1, 2, 3]


def test_tree_leaves_with_path():
    ((path, leaf),) = private.tree_leaves_with_path({"a": [7]})
    assert ("".join(map(str, path)), leaf) == ("['a'][0]", 7)


def test_keep_gpu_busy():
    with mock.patch.object(torch.cuda, "_sleep", autospec=True) as sleep:
        private.keep_gpu_busy(5)
    sleep.assert_called_once_with(5)


def test_shard_offsets(sharded):
    assert private.shard_offsets(sharded.weight) == [0, 0]


def test_tree_map_only():
    assert private.tree_map_only(int, str, {"a": [1, 2.0]}) == {"a": ["1", 2.0]}


def test_version_of():
    tensor = torch.ones(2)
    before = private.version_of(tensor)
    assert private.version_of(tensor.add_(1)) == before + 1
    with torch.inference_mode():
        assert private.version_of(torch.ones(2).add_(1)) == 0


def test_is_view():
    tensor = torch.ones(2)
    assert (private.is_view(tensor), private.is_view(tensor[1:])) == (False, True)


def test_values_of():
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], check_invariants=True)
    private.values_of(sparse).mul_(2)
    assert sparse.to_dense().tolist() == [6]


def test_local_part(group):
    spread = distribute_tensor(torch.ones(2), init_device_mesh("cpu", (1,))).requires_grad_()
    local = private.local_part(spread)
    assert type(local) is torch.Tensor
    assert private.local_part(spread) is local is private.local_part(local)


def in_backward(function):
    weight, results = torch.ones((), requires_grad=True), []
    weight.register_hook(lambda _: results.append(function()))
    (2 * weight).backward()
    return results[0]


def test_backward_pass_number():
    first, second = (in_backward(private.backward_pass_number) for _ in range(2))
    assert private.backward_pass_number() == -1 < first < second


def test_is_in_backward():
    assert (private.is_in_backward(), in_backward(private.is_in_backward)) == (False, True)


def test_may_have_backward():
    seen = []

    def forward(tensor):
        seen.append(private.may_have_backward())
        return tensor

    tensor = forward(torch.ones(1, requires_grad=True))
    checkpoint(forward, tensor, use_reentrant=True)
    torch.no_grad()(forward)(tensor)
    torch.inference_mode()(forward)(tensor)
    assert seen == [True, True, False, False]


def test_after_backward():
    weight, seen = torch.ones((), requires_grad=True), []
    weight.register_hook(lambda _: private.after_backward(lambda: seen.append(weight.grad.item())))
    (2 * weight).backward()
    assert seen == [2]


def test_count_gradient_hooks():
    weight, _ = sgd()
    assert private.count_gradient_hooks(weight) == 0
    weight.register_post_accumulate_grad_hook(print)
    assert private.count_gradient_hooks(weight) == 1


def test_is_profiling():
    with torch.profiler.profile():
        assert private.is_profiling()
    assert not private.is_profiling()


def scaled_backward(factor):
    (weight, optimizer), scaler = sgd(), torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(factor * weight.sum()).backward()
    return scaler, optimizer


def test_supports_scaling():
    scaler, optimizer = scaled_backward(torch.inf)
    probe = mock.MagicMock(**{"__bool__.return_value": False})
    setattr(optimizer, private.SUPPORTS_SCALING, probe)
    scaler.step(optimizer)
    assert probe.__bool__.called


@pytest.mark.parametrize("side", ["pre", "post"])
def test_step_hooks(side):
    (_, optimizer), order = sgd(), []
    register = getattr(optimizer, f"register_step_{side}_hook")
    first = register(lambda *_: order.append(1))
    register(lambda *_: order.append(2))
    getattr(private, f"step_{side}_hooks")(optimizer).move_to_end(first.id)
    optimizer.step()
    assert order == [2, 1]


def test_mark_as_wrapped():
    class Own(torch.optim.SGD):
        def step(self):
            pass

    private.mark_as_wrapped(step := Own.step)
    optimizer = Own([sgd()[0]], lr=1)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert optimizer.step.__func__ is step


def test_is_wrapped_by_scheduler():
    _, optimizer = sgd()
    assert not private.is_wrapped_by_scheduler(optimizer.step)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert private.is_wrapped_by_scheduler(optimizer.step)


def test_scale_tensor():
    assert private.scale_tensor(torch.amp.GradScaler("cpu")) is None
    assert private.scale_tensor(scaled_backward(1)[0]).item() == 8


def test_has_unscaled_any():
    scaler, optimizer = scaled_backward(1)
    assert not private.has_unscaled_any(scaler, {id(optimizer)})
    scaler.unscale_(optimizer)
    assert private.has_unscaled_any(scaler, {id(optimizer)})


@pytest.mark.parametrize(("factor", "flag"), [(1, 0), (torch.inf, 1)])
def test_overflow_flags(factor, flag):
    scaler, optimizer = scaled_backward(factor)
    assert private.overflow_flags(scaler, optimizer) == []
    scaler.unscale_(optimizer)
    assert [found.item() for found in private.overflow_flags(scaler, optimizer)] == [flag]


@pytest.mark.parametrize("in_order", [True, False])
def test_is_unordered_loader(in_order):
    seen = []

    def batches():
        seen.append(any(private.is_unordered_loader(f) for f, _ in traceback.walk_stack(None)))
        yield [0]

    list(DataLoader([0], batch_sampler=batches(), num_workers=1, in_order=in_order))
    assert seen == [not in_order]


def test_after_worker_signal_handlers(monkeypatch):
    handlers = private.signal_handling
    monkeypatch.setattr(  # which undoes the change below
        handlers, "_set_worker_signal_handlers", handlers._set_worker_signal_handlers
    )
    was_called = multiprocessing.get_context("fork").Event()
    private.after_worker_signal_handlers(was_called.set)
    list(DataLoader([0], num_workers=1, multiprocessing_context="fork"))
    assert was_called.is_set()


def test_uncompiled():
    model = nn.Linear(1, 1)
    assert private.uncompiled(torch.compile(model, backend="eager")) is model
    assert private.uncompiled(model) is model


def test_is_replicated(group):
    from torch.distributed._composable.replicate import replicate

    model = nn.Linear(1, 1)
    assert not private.is_replicated(model)
    assert private.is_replicated(replicate(model))


def test_is_in_join(group):
    ddp = DistributedDataParallel(nn.Linear(1, 1))
    assert not private.is_in_join(ddp)
    with Join([ddp]):
        assert private.is_in_join(ddp)


@pytest.mark.parametrize("by_present", [True, False])
def test_divides_by_present_ranks(group, by_present):
    ddp = DistributedDataParallel(nn.Linear(1, 1))
    with Join([ddp], divide_by_initial_world_size=not by_present):
        assert private.divides_by_present_ranks(ddp) == by_present


def test_option_past_the_hook(group):
    model = nn.Linear(1, 1)
    assert private.option_past_the_hook(DistributedDataParallel(model)) is None
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        assert "python_reducer" in private.option_past_the_hook(DistributedDataParallel(model))
    delaying = DistributedDataParallel(
        model,
        delay_all_reduce_named_params=[("bias", model.bias)],
        param_to_hook_all_reduce=model.weight,
    )
    assert "delay_all_reduce" in private.option_past_the_hook(delaying)


def spy_on(owner, method):
    return mock.patch.object(owner, method, wraps=getattr(owner, method))


def test_fsdp_end_of_backward(sharded):
    with spy_on(private.fsdp_state(sharded), private.FSDP_END_OF_BACKWARD) as end:
        loss = sharded(torch.ones(1, 3)).sum()
        assert not end.called
        loss.backward()
    assert end.call_count == 1


def test_fsdp_reset(sharded):
    state = private.fsdp_state(sharded)
    if not hasattr(sharded, "reset_iter_state"):
        assert not hasattr(state, private.FSDP_RESET)
        return
    sharded(torch.ones(1, 3))
    with spy_on(state, private.FSDP_RESET) as reset:
        sharded.reset_iter_state()
    assert reset.called


def test_fsdp_divisors(sharded):
    if not hasattr(sharded, "set_gradient_divide_factor"):
        pytest.skip("this torch has no set_gradient_divide_factor")
    sharded.set_gradient_divide_factor(5.0)
    assert 5.0 in map(vars(only_group(sharded)).get, private.FSDP_DIVISORS)


def test_fsdp_state(group):
    first, second = nn.Linear(1, 1), nn.Linear(1, 1)
    fully_shard([first, second], mesh=init_device_mesh("cpu", (1,)))
    assert private.fsdp_state(first) is private.fsdp_state(second) is not None


@pytest.mark.parametrize("method", ["pre_forward", "post_forward", "post_backward"])
def test_fsdp_groups(sharded, method):
    with spy_on(only_group(sharded), method) as called:
        sharded(torch.ones(1, 3)).sum().backward()
    assert called.call_count == 1


def test_fsdp_shards(sharded):
    shards = private.fsdp_shards(only_group(sharded))
    assert list(map(id, shards)) == list(map(id, sharded.parameters()))


def test_fsdp_requires_all_reduce(sharded):
    assert private.fsdp_requires_all_reduce(only_group(sharded))
    sharded.set_requires_all_reduce(False)
    assert not private.fsdp_requires_all_reduce(only_group(sharded))


def test_fsdp_reshard(sharded):
    shard = sharded.weight
    sharded.unshard()
    assert sharded.weight is not shard
    private.fsdp_reshard(only_group(sharded))
    assert sharded.weight is shard


def test_group_store(group):
    private.group_store(group).set("key", "value")
    assert private.group_store(group).get("key") == b"value"
    assert not private.group_store(dist.new_group([0])).check(["key"])


def test_group_timeout(group):
    assert (private.group_timeout(group), private.group_timeout(None)) == (TIMEOUT, None)


def test_backend_records(group):
    other = dist.new_group([0])
    assert private.backend_records()[other] == dist.get_backend_config(other)
    dist.destroy_process_group(other)
    assert other not in private.backend_records()


def lone_gloo(address="127.0.0.1"):
    return dist.ProcessGroupGloo(dist.HashStore(), 0, 1, private.gloo_options(TIMEOUT, address))


def test_gloo_options():
    gloo = lone_gloo("127.0.0.9")
    assert "127.0.0.9" in {found.laddr.ip for found in psutil.Process().net_connections("tcp4")}
    assert gloo.size() == 1


def test_with_timeout():
    options = private.with_timeout(private.gloo_options(TIMEOUT, "127.0.0.1"), 2 * TIMEOUT)
    assert dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options).options._timeout == 2 * TIMEOUT


def test_set_timeout():
    private.set_timeout(gloo := lone_gloo(), 3 * TIMEOUT)
    assert gloo.options._timeout == 3 * TIMEOUT


def test_coalesce():
    """Only NCCL can coalesce, but its methods are those of the back ends' base class."""
    backend = mock.create_autospec(sys.modules["torch._C._distributed_c10d"].Backend, instance=True)
    assert private.coalesce(backend, lambda: None) is backend._end_coalescing.return_value
    with pytest.raises(ZeroDivisionError):
        private.coalesce(backend, lambda: 1 / 0)
    assert [name for name, *_ in backend.mock_calls] == ["_start_coalescing", "_end_coalescing"] * 2
