"""Tables, statistics and charts of what the readers give."""
