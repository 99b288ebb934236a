"""What the commands share: the job that their ranks join, their workloads, and their output.

This file, `arguments`, `console`, `counters` and `processes` must not import torch, because the
doctor and the installer have to start where torch is broken.
"""
