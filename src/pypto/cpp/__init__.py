"""The C++ front end: the headers under `include`, and the process that they talk to."""

from pathlib import Path

INCLUDE_DIR = Path(__file__).parent / "include"
CMAKE_DIR = Path(__file__).parent / "cmake"
