"""Counts a run in the tuned run's steps, and has its data and its schedulers follow that count."""
