"""Questions about a run's folder."""
