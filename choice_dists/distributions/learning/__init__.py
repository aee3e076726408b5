"""Learning rules, and the distribution of the choices that they make."""
