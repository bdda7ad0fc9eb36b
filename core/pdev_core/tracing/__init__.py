"""Tracing: a Python function becomes a program, which runs as one plan on each device."""
