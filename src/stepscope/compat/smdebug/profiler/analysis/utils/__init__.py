"""Frames of events, and what is computed from them."""
