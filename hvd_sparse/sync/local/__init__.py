"""Local steps. strategy.py decides when the nodes sync, and averaging.py carries a sync out."""
