"""Reverse-mode differentiation. The rules themselves are declared with their ops."""
