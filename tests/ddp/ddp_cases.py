"""All cases for two ranks."""

import sys
import warnings

import front_end_cases
import keyword_cases
import launch_order_cases
import ranks
import wrapper_cases

ranks.include(globals(), wrapper_cases, keyword_cases, front_end_cases, launch_order_cases)


def case_neither_horovod_nor_mpi_was_imported():
    assert not [name for name in sys.modules if name.startswith(("horovod", "mpi4py"))]


if __name__ == "__main__":
    warnings.filterwarnings("error", module="hvd_sparse")
    ranks.main(globals())
