import argparse
import dataclasses
import faulthandler
import functools
import gc
import itertools
import os
import re
import sys
import time
import traceback
from collections import Counter, defaultdict
from contextlib import ExitStack
from unittest import mock

import torch
from gpu.running import gpu_back_end

from generator import bugs, each_pass, foreign, harness, on_gpu, programs
from pypto.backends.cpu import target


def options():
    parser = argparse.ArgumentParser(description="Compare the back ends on random programs.")
    parser.add_argument(
        "--seed",
        type=int,
        default=0,
        help=f"of the first program; from {programs.WHOLE_TENSORS} on they take whole tensors",
    )
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--plant", choices=bugs.BUGS, help="a bug that should be found")
    parser.add_argument("--keep-going", action="store_true", help="sum up by kind of finding")
    parser.add_argument("--contractions", action="store_true", help="skip the other programs")
    parser.add_argument("--threads", type=int, default=3, help="with 1, findings always repeat")
    parser.add_argument("--show", action="store_true", help="print the programs and run nothing")
    parser.add_argument("--lanes", type=int, choices=[4, 8, 16], help="plan for such registers")
    parser.add_argument("--gpu", action="store_true", help="try the GPU back end, not the CPU's")
    parser.add_argument("--compile-for", choices=foreign.TARGETS, help="and run nothing")
    parser.add_argument("--each-pass", action="store_true", help="interpret every pass's result")
    return parser.parse_args()


def checker(args, stack):
    """Sets the process up, and gives the function that tries one seed."""
    os.environ["PYPTO_VERIFY_IR"] = "1"
    faulthandler.enable()
    torch.set_num_threads(args.threads)
    if args.lanes:
        other = dataclasses.replace(target.current(), lanes=args.lanes)
        mock.patch.object(target, "current", lambda: other).start()
    if args.plant:
        bugs.BUGS[args.plant].start()
    if args.gpu:
        stack.enter_context(gpu_back_end())
        return on_gpu.check
    if args.compile_for:
        return functools.partial(foreign.check, foreign.TARGETS[args.compile_for])
    return each_pass.check if args.each_pass else harness.check


def attempt(check, seed):
    """Gives what the program exercised, what went wrong, and a text that like findings share."""
    try:
        features, problem = check(seed)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = re.sub(r"\d+", "#", str(error).partition("\n")[0])[:100]
        kind = f"{type(error).__name__} in {place.name}: {message}"
        return (), traceback.format_exc(limit=-3), kind
    return features, problem, problem and re.sub(r"\S*\d\S*", "#", problem)[:100]


def main(stack):
    args = options()
    seeds = itertools.count(args.seed)
    seeds = filter(programs.is_contraction, seeds) if args.contractions else seeds
    seeds = itertools.islice(seeds, args.count)
    if args.show:
        print(*(programs.generate(seed).source for seed in seeds), sep="\n")
        return 0
    check, seen, findings = checker(args, stack), Counter(), defaultdict(list)
    gc.freeze()  # Each full collection would walk all of torch.
    start = time.perf_counter()
    for seed in seeds:
        # A crash prints the stack, in which the name of this frame's file gives the seed.
        call = compile("attempt(check, seed)", f"<seed {seed}>", "eval")
        features, problem, kind = eval(call, {"attempt": attempt, "check": check, "seed": seed})
        seen.update(features)
        if problem and kind not in findings:
            print(f"seed {seed}: {problem}", flush=True)
        if problem and not args.keep_going:
            print(programs.generate(seed).source)
            return 1
        if problem:
            findings[kind].append(seed)
    for kind, found in sorted(findings.items(), key=lambda item: -len(item[1])):
        print(f"{len(found):5} x {kind} (seeds {', '.join(map(str, found[:8]))})")
    different, seconds = sum(map(len, findings.values())), time.perf_counter() - start
    print("exercised:", ", ".join(f"{name} {count}" for name, count in sorted(seen.items())))
    print(f"{args.count} programs in {seconds:.1f} s, {different} different")
    return int(different > 0)


with ExitStack() as stack:
    sys.exit(main(stack))
