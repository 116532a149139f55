import argparse
import os
import sys
import time
from collections import Counter, defaultdict

import torch

import pypto
from python_programs.judge import Outcome, judge, reproducer
from python_programs.shrink import shrink
from python_programs.writer import FEATURES, generate


def parse_arguments():
    parser = argparse.ArgumentParser(description="Compare random kernels with plain Python.")
    option = parser.add_argument
    option("--seed", type=int, default=0, help="of the first program")
    option("--count", type=int, default=200)
    option("--backend", choices=["interpreter", "cpu"], default="interpreter")
    option("--debug", action="store_true", help="run the kernels with PYPTO_DEBUG=1")
    option("--large", action="store_true", help="compile as if every tile were too large to copy")
    option("--keep-going", action="store_true", help="go on, and shrink one finding of each kind")
    option("--no-shrink", action="store_true", help="with --keep-going, only list the seeds")
    option("--show", action="store_true", help="print every program, as it was generated")
    option(
        "--without",
        action="append",
        default=[],
        choices=FEATURES,
        metavar="FEATURE",
        help=f"leave out one of: {'; '.join(FEATURES)}",
    )
    return parser.parse_args()


def summarise(seeds, exercised):
    print("Exercised:", "; ".join(f"{name} {count}" for name, count in sorted(exercised.items())))
    for outcome in Outcome:
        kinds = sorted(seeds[outcome].items(), key=lambda item: -len(item[1]))
        print(f"{outcome.value}: {sum(len(found) for _, found in kinds)}")
        for kind, found in kinds:
            if kind:
                print(f"{len(found):7}  {kind} (seeds {', '.join(map(str, found[:3]))})")


def main():
    args = parse_arguments()
    os.environ.update(
        PYPTO_BACKEND=args.backend, PYPTO_DEBUG=str(int(args.debug)), PYPTO_VERIFY_IR="1"
    )
    torch.set_num_threads(1)
    if args.large:
        pypto.language.choices.SMALL = 0
    seeds = {outcome: defaultdict(list) for outcome in Outcome}
    exercised, failed, start = Counter(), False, time.process_time()
    for seed in range(args.seed, args.seed + args.count):
        if sys.stderr.isatty():
            print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)
        program = generate(seed, args.without)
        verdict = judge(program)
        exercised.update(program.features)
        alike = seeds[verdict.outcome][verdict.kind]
        alike.append(seed)
        failed |= verdict.is_finding
        is_new = verdict.is_finding and len(alike) == 1
        if args.show or (is_new and not args.no_shrink):
            shown = (program, verdict) if args.show else shrink(program, verdict)
            print(f"# Seed {seed}: {verdict.outcome.value}\n{reproducer(*shown)}", flush=True)
        if failed and not args.keep_going:
            return 1
    summarise(seeds, exercised)
    print(f"{args.count} programs in {time.process_time() - start:.0f} s of CPU time")
    return int(failed)


sys.exit(main())
