"""`make prove`. It exits with 1 if a claim that it attempts is refuted or not proved."""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence

from primrefs.opinfos.ops import SPECS

from . import results
from .claims import is_pointwise
from .prover import LIMIT
from .targets import TARGETS


def _options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make prove", description=__doc__)
    pointwise = [name for name, spec in SPECS.items() if is_pointwise(spec)]
    parser.add_argument("--ops", default=",".join(pointwise), help="names, with commas between")
    parser.add_argument("--target", choices=TARGETS, default="refs")
    parser.add_argument("--limit", type=int, default=LIMIT, help="the solver's work for each claim")
    parser.add_argument("--save", action="store_true", help="attempt all, and store the results")
    options = parser.parse_args(argv)
    options.ops = list(dict.fromkeys(name.strip() for name in options.ops.split(",")))
    for name in options.ops:
        if name not in pointwise:
            parser.error(f"{name!r} is no pointwise op; choose from {', '.join(pointwise)}")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options = _options(argv)
    stored = results.load(options.target)
    hopeless = {x.key: x for x in stored if x.verdict == "not proved" and not options.save}
    found, passed = [], True
    for name in options.ops:
        for problem in TARGETS[options.target](SPECS[name]):
            if problem.key in hopeless:
                found.append(hopeless[problem.key])
                print(f"{found[-1]} (stored; --save tries again)")
                continue
            found.append(problem.solve(options.limit))
            passed &= found[-1].verdict == "proved"
            print(found[-1], flush=True)
    counts = Counter(result.verdict for result in found)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in results.VERDICTS))
    if options.save:
        others = [x for x in stored if x.op in SPECS and x.op not in options.ops]
        results.save(options.target, [*others, *found])
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
