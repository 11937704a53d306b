"""Launching a script, and watching over it from outside."""
