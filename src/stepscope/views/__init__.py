"""What people see of a run: the terminal summary, the charts and the report."""
