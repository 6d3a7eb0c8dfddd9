"""Ready models: a hidden level behind each column of a log, with spikes and jumps."""
