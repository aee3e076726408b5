"""The learning formula model."""
