"""The belief about an event plant, its matrices, and the window diagnoser."""
