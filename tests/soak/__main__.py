"""Run random problems against the reference between guard pages, and load damaged files."""

import argparse
import secrets
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import count, islice, takewhile

from tests.soak.cases import run_case
from tests.soak.supervisor import outcomes


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="how long (default: 20)")
    parser.add_argument("--cases", type=int, help="stop after this many, if that is sooner")
    parser.add_argument("--seed", type=int, help="the first seed (default: a random one)")
    parser.add_argument("--replay", type=int, nargs="+", metavar="SEED", help="show these cases")
    parser.add_argument("--gpu", choices=["real", "imitated"], help="soak the CUDA engine instead")
    options = parser.parse_args(arguments)

    first = secrets.randbelow(10**9) if options.seed is None else options.seed
    start, totals, failed = time.monotonic(), Counter(), []
    seeds = takewhile(lambda _: time.monotonic() < start + 60 * options.minutes, count(first))
    seeds = options.replay or islice(seeds, options.cases)
    if not options.replay:
        print(f"Seeds from {first}. Ctrl-C ends the run early.", flush=True)
    run = partial(run_case, is_verbose=bool(options.replay), gpu=options.gpu)
    with suppress(KeyboardInterrupt):
        for seed, counts, failure in outcomes(run, seeds):
            totals.update(counts, cases=1)
            if failure:
                failed.append(seed)
                print(f"\n== Seed {seed} failed\n{failure}", flush=True)

    for name, total in sorted(totals.items()):
        print(f"{total:>15,.0f}  {name}")
    print(
        f"{len(failed)} of {totals['cases']:,} failed in {(time.monotonic() - start) / 60:.1f} min"
    )
    if failed:
        gpu = ["--gpu", options.gpu] if options.gpu else []
        print("To see them again: python -m tests.soak", *gpu, "--replay", *failed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
