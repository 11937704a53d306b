"""Profiling windows, and what of them needs no framework."""
