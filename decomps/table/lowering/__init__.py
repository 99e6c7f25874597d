"""Primitives that a backend lacks, written in those that it has."""

from ...kernels.plain_power import lowered_pow

LOWERINGS = {"pow": lowered_pow}
"""What every table replaces, by its name in `refs.prims`."""
