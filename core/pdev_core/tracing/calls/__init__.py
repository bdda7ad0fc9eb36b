"""From a call of a traced function to the trace that serves it."""
