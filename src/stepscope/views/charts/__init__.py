"""Plotly figures as plain dicts, which are much faster to build than its classes. None means no data."""
