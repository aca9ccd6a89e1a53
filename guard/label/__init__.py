"""Labels and cleans alignment data."""

from guard.label.labeller import Labeller

__all__ = ["Labeller"]
