"""Loads a transformers model, taps it, and runs it over passages."""
