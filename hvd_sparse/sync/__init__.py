"""What happens around the reducer in a training loop: the session, and when the ranks sync."""
