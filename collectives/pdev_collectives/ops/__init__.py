"""The collectives, each with its gradient."""
