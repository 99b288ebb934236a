"""Moves bytes between ranks, over Horovod, torch.distributed or TCP, or within one process."""
