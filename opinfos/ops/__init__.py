"""The specs, one module for each family of ops. Each module lists its own in `OPS`."""

from . import clamps, entropies, logistic, logsums, powers, selections, softmaxes

SPECS = {
    spec.name: spec
    for family in (clamps, selections, powers, logsums, softmaxes, logistic, entropies)
    for spec in family.OPS
}
