"""Distances between mixture densities, and the composite costs that are built on them."""
