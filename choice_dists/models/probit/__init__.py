"""The multinomial probit formula model."""
