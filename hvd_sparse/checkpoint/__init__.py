"""Saved error-feedback state: its files, and how the ranks write and read them together."""
