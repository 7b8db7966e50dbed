"""A physics-informed loss through an adaptive ODE solver."""
