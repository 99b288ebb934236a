"""Launches jobs on clusters. Only the agent imports torch, and nothing imports Horovod."""
