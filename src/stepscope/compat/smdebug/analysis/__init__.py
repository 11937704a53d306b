"""Helpers for rules."""
