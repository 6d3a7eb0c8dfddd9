"""What every layer shares: failure handling, batches, devices and files."""
