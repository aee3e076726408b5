"""Draws of a model's parameters, from any source, and what follows from them."""
