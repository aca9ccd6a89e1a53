"""Stored heads, and the scores that they give to activations, whoever computed those."""
