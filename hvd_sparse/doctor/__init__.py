"""`hvd-sparse doctor`: checks a machine or cluster.

On each rank, a child process runs the probes, and the command watches it for a crash or a hang.
"""
