"""Event plants, their sensors and the window diagnoser."""
