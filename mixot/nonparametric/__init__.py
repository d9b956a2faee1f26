"""The nonparametric MLE.

Its number of atoms depends on the data, and its gap needs more digits than float32 has. So it is
solved on the host in float64, and JAX evaluates the kernel.
"""
