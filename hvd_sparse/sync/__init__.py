"""Connects the reducer to a training loop: the session, and the strategies for when ranks sync."""
