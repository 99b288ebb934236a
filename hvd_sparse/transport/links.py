"""The limits of the TCP transport, for the reducer and for the tools that import no torch."""

HIGH_LATENCY_ROUND_TRIP_S = 0.004  # from here on, a link counts as one of high latency
MOST_TCP_RANKS = 64  # since each peer takes two threads
