"""Filters any model's reply as it arrives, with the local model's cache."""
