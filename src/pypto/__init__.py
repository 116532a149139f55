"""OpenPTO: an independent compiler and runtime for the PyPTO tile language."""
