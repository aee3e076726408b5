"""Saving and loading fits and posteriors."""

from choice_dists.storage.results import load, save

__all__ = ["load", "save"]
