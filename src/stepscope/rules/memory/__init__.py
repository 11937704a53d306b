"""What the rules on memory share: its course over time, what holds it, and how both are told."""
