"""Random kernels that try the front end, judged by running the same text as plain Python.

`writer` and `statements` compose a program from the tables in `grammar` and `places`, and it starts
with the definitions in `library`. `judge` runs it against `stand_in` and against `pypto`, and
`shrink` reduces a finding.
"""
