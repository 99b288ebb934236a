"""Gathers this folder's cases, so that they share one launch."""

import assigned_gradient_cases
import delayed_gradient_cases
import fresh_broadcast_cases
import grad_mode_cases
import message_cases
import ranks
import saved_feedback_cases
import steered_optimizer_cases

import hvd_sparse.torch as hvd

ranks.include(
    globals(),
    message_cases,
    fresh_broadcast_cases,
    assigned_gradient_cases,
    steered_optimizer_cases,
    saved_feedback_cases,
    grad_mode_cases,
    delayed_gradient_cases,
)

if __name__ == "__main__":
    ranks.main(globals(), lambda: hvd.init(process_sets="dynamic"))
