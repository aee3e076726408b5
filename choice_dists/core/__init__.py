"""The model protocol and the error types."""
