"""Every case, in the order of the report."""

from bench.cases import footprint, overload, replacement, scaling, soak, throughput

CASES = [
    case
    for module in (throughput, replacement, overload, scaling, footprint, soak)
    for case in module.CASES
]
