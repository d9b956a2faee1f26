"""Priors and posteriors over mixing measures."""
