"""The layout of a thread's scratch memory, whose address generated code calls its context.

A launch has one such block for each thread, `STRIDE` bytes apart. The header is made of I64s,
which start as zeros.
"""

THREADS = 0  # how many this thread may share work among, from itself on: see `routines.pool`
STRIDE = 8
POOL = 16
CALLER = 24  # the context of the launching thread
STATUS = 32
HOST = 40  # the function that serves host calls
SHARED = 48  # the address of the locals that belong to no parallel loop
POLL = 56  # the host's `poll(context)`, or 0: see `routines.checkpoint`
FUEL, POLLED = 64, 72
# The rest is the Python runtime's own.
SHARED_BYTES, CONTEXTS = 80, 88  # what this scratch has room for
RAISED = 96  # three words: the exception of a signal's handler
PROFILE = 120  # where this thread counts, in a profiled kernel
# Three words of the caller's: the site of a failed check or `NO_FAULT`, its index and its size.
FAULT, FAULT_BYTES, NO_FAULT = 128, 24, -1
HEADER_BYTES = 256

# The locals of parallel loops follow.
LOCALS = HEADER_BYTES

# What a kernel returns.
DONE, OTHER_ALIASES, OUT_OF_MEMORY, STOPPED, OUT_OF_RANGE, TOO_LARGE = range(6)
