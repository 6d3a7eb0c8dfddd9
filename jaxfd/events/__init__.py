"""Event plants: automata, sensors, anomaly patterns and their simulation."""
