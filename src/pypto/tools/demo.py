"""Runs a decode step of paged attention, and checks and times it against PyTorch."""

import argparse
import runpy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> int:
    program = runpy.run_module("openpto.demo", run_name="__main__")
    print(f"The program is {program['__file__']}")
    return 0
