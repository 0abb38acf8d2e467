"""Compare random programs, translated, with the same programs run eagerly.

A seed fixes a program and its calls. With every fourth seed, internal errors are also injected
into the translator, which must still give eager's answers.

    python tests/fuzz/run.py --count 5000
    python tests/fuzz/run.py --first 1234 --count 1 --shrink
"""

import argparse
import collections
import gc
import math
import sys
import time

from fuzz_harness import CALLS, find_fault, shrink
from fuzz_programs import write_program

import sot

INJECT_EVERY = 4
COUNTERS = ("translations", "cache_hits", "graph_breaks", "fallbacks", "internal_errors")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="how many programs")
    parser.add_argument("--shrink", action="store_true", help="print each failing program, made as short as possible")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no more programs after this long")
    parser.add_argument("--backend", default="replay")
    options = parser.parse_args()
    gc.freeze()  # so that collections need not walk all of Paddle
    total, failures = collections.Counter(), 0
    deadline = time.monotonic() + options.seconds
    with sot.override(backend=options.backend):
        for seed in range(options.first, options.first + options.count):
            if time.monotonic() > deadline:
                break
            total["programs"] += 1
            source, inject = write_program(seed), seed % INJECT_EVERY == 0
            fault = find_fault(source, seed, inject)
            total.update({name: getattr(sot.stats(), name) for name in COUNTERS})
            if fault and options.shrink:
                source = shrink(source, seed, inject)
                fault = f"{find_fault(source, seed, inject)}\n{source}"
            if fault:
                failures += 1
                print(f"--- seed {seed}: {fault}", flush=True)
    counters = ", ".join(f"{total[name]} {name.replace('_', ' ')}" for name in COUNTERS)
    summary = f"{total['programs']} programs of {CALLS} calls, {failures} failed"
    print(f"Python {sys.version.split()[0]}: {summary} ({counters})")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
