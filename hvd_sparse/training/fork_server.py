"""Makes multiprocessing's fork server survive the stop signals that its rank catches.

Only the fork server imports this module. See `workers.protect_loaders`.
"""

import os

from hvd_sparse.training.workers import survive_with

survive_with(os.getppid())
