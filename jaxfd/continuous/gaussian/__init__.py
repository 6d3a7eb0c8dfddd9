"""The Gaussian filter, for linear plants."""
