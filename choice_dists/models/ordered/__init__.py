"""The ordered formula model."""
