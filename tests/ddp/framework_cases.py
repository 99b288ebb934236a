"""The cases of Accelerate, the Trainer and Lightning, in one launch since they import slowly."""

import os
import warnings
from unittest import mock

import framework_accelerate_cases
import framework_lightning_cases
import framework_trainer_cases
import pytest
import ranks
import torch.distributed as dist
from accelerate.state import AcceleratorState
from framework_checks import assert_same

from hvd_sparse.ddp.lightning import CompressionCallback
from hvd_sparse.ddp.transformers import compress

ranks.include(
    globals(), framework_accelerate_cases, framework_trainer_cases, framework_lightning_cases
)


def case_one_process_trains_as_without_compression():
    """It leaves the job, so it comes last."""
    name = f"alone-{dist.get_rank()}"
    dist.destroy_process_group()
    AcceleratorState._reset_state(reset_partial_state=True)
    launcher = ("RANK", "WORLD_SIZE", "TORCHELASTIC", "MASTER_")
    alone = {k: v for k, v in os.environ.items() if not any(part in k for part in launcher)}
    with mock.patch.dict(os.environ, alone, clear=True):
        cases = framework_trainer_cases
        stock = cases.trained(cases.make_trainer(name))
        saving = cases.make_trainer(name, save_strategy="steps", save_steps=2)
        assert_same(cases.trained(saving, "sign", staleness=1), stock)
        halfway = cases.folder(name) / "checkpoint-2"
        assert_same(cases.trained(cases.make_trainer(name), "sign", halfway), stock)

        os.environ["OMPI_COMM_WORLD_SIZE"] = "2"
        with pytest.raises(ValueError, match="the Trainer sees one process"):
            compress(saving)
        del os.environ["OMPI_COMM_WORLD_SIZE"]

        cases = framework_lightning_cases
        with mock.patch.object(dist, "get_rank", return_value=0):  # which seeds the samples
            stock, module = (
                cases.fitted(cases.make_trainer(*callbacks, strategy="auto", devices=1))
                for callbacks in ([], [CompressionCallback("sign", staleness=1)])
            )
        assert_same(module, stock)


if __name__ == "__main__":
    warnings.filterwarnings("error", module="hvd_sparse")
    ranks.main(globals())
