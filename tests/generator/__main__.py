import argparse
import dataclasses
import faulthandler
import functools
import os
import sys
import traceback
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import torch
from gpu.running import gpu_back_end

from generator import bugs, foreign, harness, on_gpu, programs
from pypto.backends.cpu import target


def main(stack):
    parser = argparse.ArgumentParser(description="Compare the back ends on random programs.")
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--plant", choices=bugs.BUGS, help="a bug that should be found")
    parser.add_argument("--keep-going", action="store_true", help="list all failing seeds")
    parser.add_argument("--lanes", type=int, choices=[4, 8, 16], help="plan for such registers")
    parser.add_argument("--gpu", action="store_true", help="try the GPU back end, not the CPU's")
    parser.add_argument("--compile-for", choices=foreign.TARGETS, help="and run nothing")
    args = parser.parse_args()
    os.environ["PYPTO_VERIFY_IR"] = "1"
    faulthandler.enable()
    torch.set_num_threads(3)
    if args.lanes:
        other = dataclasses.replace(target.current(), lanes=args.lanes)
        mock.patch.object(target, "current", lambda: other).start()
    if args.plant:
        bugs.BUGS[args.plant].start()
    check = harness.check
    if args.gpu:
        stack.enter_context(gpu_back_end())
        check = on_gpu.check
    if args.compile_for:
        check = functools.partial(foreign.check, foreign.TARGETS[args.compile_for])
    seen, failures = Counter(), 0
    for seed in range(args.seed, args.seed + args.count):
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # survives a crash
        try:
            features, problem = check(seed)
        except Exception:
            features, problem = (), traceback.format_exc(limit=-3)
        seen.update(features)
        if problem:
            failures += 1
            print(f"seed {seed}: {problem}", flush=True)
            if not args.keep_going:
                print(programs.generate(seed).source)
                return 1
    print(f"{args.count} programs, {failures} different; exercised: {dict(sorted(seen.items()))}")
    return int(failures > 0)


with ExitStack() as stack:
    sys.exit(main(stack))
