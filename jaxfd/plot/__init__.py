"""Pictures of results. Each function returns a matplotlib `Figure`, and opens no window."""
