"""Reproduces the simulations of the TCGRNN paper and the RBFN with Kalman filter paper (see docs/methods.md)."""
