"""Tables, model files and checkpoints."""
