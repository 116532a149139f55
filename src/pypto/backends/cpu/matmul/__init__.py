"""The matrix product, as routines that are generated for each pairing of types and layouts.

Each element of the result is one chain of dot steps in the order of K. Blocks only pause that
chain, so the bits depend on neither M, N, the user's tiles, the route taken nor the threads.
"""
