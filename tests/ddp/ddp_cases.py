"""All cases for two ranks."""

import sys
import warnings

import keyword_cases
import launch_order_cases
import ranks
import wrapper_cases

for _module in (wrapper_cases, keyword_cases, launch_order_cases):
    globals().update({k: v for k, v in vars(_module).items() if k.startswith("case_")})


def case_neither_horovod_nor_mpi_was_imported():
    assert not [name for name in sys.modules if name.startswith(("horovod", "mpi4py"))]


if __name__ == "__main__":
    warnings.filterwarnings("error", module="hvd_sparse")
    ranks.main(globals())
