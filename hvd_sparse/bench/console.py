"""The console of `bench launches`."""

from hvd_sparse.toolkit.console import plain_console as plain_console
