"""What the command writes, and where."""
