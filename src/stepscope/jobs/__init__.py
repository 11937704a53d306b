"""Runs in the background, with their code, channels and artefacts, and the endpoints that serve their models."""
