"""Layouts of choice data, independent of the distribution of the errors."""
