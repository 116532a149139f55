"""Contractions on the CPU.

`lowering` cuts each into blocks, and takes one of three routes:

- Many rows (`blocked`): ordinary nests pack the operands (`packing`), and a shared routine
  multiplies the packed blocks (`micro_kernel`).
- Few rows (`layouts`): one fused loop decodes B in registers on its way to the multiplier
  (`streaming`, `steps`, `results`). Codes in words are first read as bytes (`words`).

A depthwise convolution whose channels lie side by side becomes ordinary nests (`depthwise`).
- One row, and a batch that lies side by side (`depthwise`): an ordinary nest along the batch.

An ordered sum is one chain of dot steps in the order of K on every route. Blocks only pause that
chain, so its bits depend on neither M, N, the layouts nor the threads.
"""
