"""Imported only by multiprocessing's fork server, which it makes survive with its rank."""

import os

from hvd_sparse.training.workers import survive_with

survive_with(os.getppid())
