"""The rules of global arrays. Each runs in the caller, and emits only local ops and collectives."""
