"""All cases of this folder, for one launch. Any warning that a case does not expect fails it."""

import functools
import warnings
from unittest import mock

import contract_cases
import front_end_cases
import gan_cases
import internals
import join_cases
import local_steps_cases
import model_cases
import optimizer_cases
import option_cases
import ranks
import recipe_cases
import scaler_cases
import sparse_cases
import staleness_cases

import hvd_sparse.torch as hvd
from hvd_sparse.transport.horovod import transport_of

ranks.include(
    globals(),
    contract_cases,
    gan_cases,
    join_cases,
    local_steps_cases,
    model_cases,
    optimizer_cases,
    option_cases,
    recipe_cases,
    scaler_cases,
    sparse_cases,
    staleness_cases,
    front_end_cases,
)

# Where the schedule, the back end or the number of ranks could matter.
CORE = [
    "average",
    "accumulation_with_left_over_passes",
    "process_set",
    "two_optimizers_with_equal_names",
    "join_with_an_unnamed_loss_allreduce",
    "horovods_own_join",
    "join_before_the_first_step",
    "join_across_the_end_of_the_warmup",
    "join_finishes_a_pending_reduction",
    "channels_last",
    "blocking_layers",
    "unused_parameters_in_any_order",
    "unused_parameters_around_a_blocking_layer",
    "a_rank_without_backward",
    "buckets_leave_during_the_backward_pass",
    "plain_scaler_step",
    "local_steps_on_a_node_of_two",
    "sparse_missing_on_some_ranks_or_all",
    "staleness_and_auto_with_uneven_data",
    "portable_staleness_with_an_unnamed_allreduce_after_each_step",
]
# Where it matters that the portable path advances only when it is called.
PORTABLE = [
    "two_optimizers_with_equal_names",
    "join_finishes_a_pending_reduction",
    "unused_parameters_around_a_blocking_layer",
    "buckets_leave_during_the_backward_pass",
    "a_rank_without_backward",
    "staleness_with_an_unnamed_allreduce_after_each_step",
]


def on_the_portable_path(case):
    transport = transport_of(hvd.global_process_set)
    assert transport.cpp_transport is not None
    with mock.patch.object(transport, "is_native", False):
        case()


for _name in PORTABLE:
    _case = globals()[f"case_{_name}"]
    globals()[f"case_portable_{_name}"] = functools.partial(on_the_portable_path, _case)


def main(init=hvd.init):
    warnings.simplefilter("error", UserWarning)
    with internals.use_small_buckets():
        ranks.main(globals(), init)


if __name__ == "__main__":
    main()
