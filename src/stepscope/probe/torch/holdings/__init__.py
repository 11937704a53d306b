"""What holds the memory of a process, and what of it keeps growing."""
