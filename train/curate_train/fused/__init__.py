"""Layers with a hand-written backward pass, which stand in for the model's own while it trains.

A compiler is given the plain formulas, and fuses them itself.
"""
