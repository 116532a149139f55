"""Contractions on the CPU.

`lowering` cuts each into blocks, and takes one of two routes:

- Many rows (`blocked`): ordinary nests pack the operands (`packing`), and a shared routine
  multiplies the packed blocks (`micro_kernel`).
- Few rows (`layouts`): one fused loop decodes B in registers on its way to the multiplier
  (`streaming`, `steps`).

An ordered sum is one chain of dot steps in the order of K on both routes. Blocks only pause that
chain, so its bits depend on neither M, N, the layouts nor the threads.
"""
