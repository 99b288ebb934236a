"""Aids for a training loop under either front end: the sampler, and stopping on a signal."""
