"""The compressed allreduce of one bucket of tensors."""
