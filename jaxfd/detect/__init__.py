"""What an engine must do, and the one driver that makes a detector of it."""
