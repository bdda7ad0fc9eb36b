"""Recording ops as a program, and running a program op by op again."""
