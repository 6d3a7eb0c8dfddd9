"""From a formula to a monitor's table. Nothing else uses Spot."""
