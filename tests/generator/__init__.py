"""A seeded generator of whole programs, which compares the CPU back end with the interpreter.

Run it alone with `python -m generator --count 2000` in the tests folder.
"""
