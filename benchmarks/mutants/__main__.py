"""usage: python -m benchmarks.mutants [--seed N] [--count N]

Draws mutants until `count` of them break a program. The status is 1 if under 98% are caught and right afterwards.
"""

import argparse
import os
import random
import sys
import time
from collections import Counter

from benchmarks.mutants import generated, scaffold
from benchmarks.mutants.measure import broken_by, measure, survey

SUBJECTS = {"scaffold": (scaffold.Scaffold, scaffold.draw), "generator": (generated.Generated, generated.draw)}


def main():
    parser = argparse.ArgumentParser(usage=__doc__.removeprefix("usage: "))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--subject", choices=SUBJECTS, help="By default, half are of each.")
    parser.add_argument("--verbose", "-v", action="store_true", help="Print every mutant, not only the survivors.")
    options = parser.parse_args()
    if options.count < 2:
        parser.error("--count must be at least 2")
    os.environ.pop("CROSSTIE_CHECK", None)
    names, total = [options.subject] if options.subject else list(SUBJECTS), Counter()
    for name in names:
        (subject, draw), rng, counts = SUBJECTS[name], random.Random(f"{name} {options.seed}"), Counter()
        known = survey(subject())
        if subject is generated.Generated:
            subject().addresses([node for cases in known.values() for each in cases for node in each.nodes])
        while counts["break a program"] < options.count // len(names):
            mutant, start = draw(rng), time.process_time()
            counts["drawn"] += 1
            if broken := broken_by(mutant, subject, random.Random(str(mutant))):
                outcome = measure(mutant, subject, known, *broken)
                counts.update({"break a program": 1, "caught": outcome.caught})
                counts["caught and right afterwards"] += outcome.caught and outcome.right
                counts["right by the certificate alone"] += outcome.right_by_certificate
                counts["right with first use"] += outcome.right
                if options.verbose or not all(outcome):
                    print(f"{time.process_time() - start:5.2f} s  {mutant}: {outcome}", flush=True)
        print(f"{name}: " + ", ".join(f"{count} {what}" for what, count in counts.items()), flush=True)
        total += counts
    rate = total["caught and right afterwards"] / total["break a program"]
    print(f"{rate:.1%} caught and right afterwards, in {time.process_time():.0f} s of processor time")
    sys.exit(rate < 0.98)


if __name__ == "__main__":
    main()
