"""`hvd-sparse demo`: trains a small transformer on two ranks, dense and then compressed."""
