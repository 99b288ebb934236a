"""The limits of the TCP transport, kept apart so that tools can import them without torch."""

HIGH_LATENCY_ROUND_TRIP_S = 0.004  # a link with at least this round trip is a high-latency link
MOST_TCP_RANKS = 64  # since each peer takes two threads
