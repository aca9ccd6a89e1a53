"""Fitting, calibrating and evaluating heads."""
