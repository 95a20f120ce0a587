"""Choosing tokens by a one-bit sketch of the keys, and attention over the chosen ones."""
