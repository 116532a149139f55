"""The CPU back end: buffer IR to loop IR to LLVM, and what runs the result."""
