"""Runs a function in a forked child, which costs far less than starting Python and torch again."""

import multiprocessing
import warnings

import torch


def start(function, *args):
    def run():
        torch.set_num_threads(1)  # torch's own threads do not survive a fork
        function(*args)

    child = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of threads
        child.start()
    return child


def status(child):
    child.join(300)
    child.kill()
    child.join()
    return child.exitcode


def check(function, *args):
    assert status(start(function, *args)) == 0, "see the child's traceback in the captured output"
