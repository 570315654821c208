"""The driver behind contrib/compare."""
