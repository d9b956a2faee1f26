"""The one solver behind every method: starts, steps, status and derivatives."""
