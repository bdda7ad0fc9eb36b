"""Traces as objects that users list, call, save and load."""
