"""A likelihood's shape about its maximum: derivatives, cumulants and profiles."""
