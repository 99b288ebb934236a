"""Builds and checks Horovod. It needs torch at build time, so it cannot be a pip requirement."""
