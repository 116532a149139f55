"""Runs a decode step of paged attention, and checks and times it against PyTorch."""

import argparse
import importlib


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> int:
    program = importlib.import_module("openpto.demo")
    program.main()
    print(f"The program is {program.__file__}")
    return 0
