"""The arguments, names and objects that a traced function reads and rebinds."""
