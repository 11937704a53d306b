"""Rules: from recorded tables to findings. A rule never sees a framework."""
