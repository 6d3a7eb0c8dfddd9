"""Tables, model files and saved states."""
