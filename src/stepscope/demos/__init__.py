"""Small trainings with a planted bug. They know nothing of stepscope."""
