"""`local_steps` among Horovod's own calls."""

from unittest import mock

import pytest
import ranks
import torch
from trainee import Trainee

import hvd_sparse.torch as hvd
from hvd_sparse.transport.horovod import transport_of


def case_local_steps_on_a_node_of_two():
    """One node skips a step that ends in an exchange. With two ranks in all, each is a node."""
    node = max(hvd.rank(), 1) if hvd.size() > 2 else hvd.rank()
    trainee, scaler = Trainee(compression="balanced", local_steps=3), torch.amp.GradScaler("cpu")
    trainee.broadcast()
    with mock.patch.object(transport_of(hvd.global_process_set), "host", f"node {node}"):
        for step in range(6):
            trainee.optimizer.zero_grad()
            loss = trainee.model(torch.full((2, 96), hvd.rank() + 0.5), step).mean()
            scaler.scale(loss * (torch.inf if (step, hvd.rank()) == (2, 0) else 1)).backward()
            scaler.step(trainee.optimizer)
            scaler.update()
            assert hvd.allreduce(torch.tensor(step), op=hvd.Sum) == step * hvd.size()
            held = set(hvd.allgather_object((node, ranks.digest(trainee.model.parameters()))))
            assert len(held) == len({node for node, _ in held})
            assert len({digest for _, digest in held}) == (1 if step % 3 == 2 else len(held))
    with pytest.raises(RuntimeError, match=r"hvd.join\(\) does not work with local_steps"):
        hvd.join()
