"""Serves the C++ program that started this process, over the socket that is its standard input."""

import contextlib
import os
import signal
import socket

from pypto.cpp import wire
from pypto.cpp.session import Session

signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the program's to handle
# Our own children must not hold the socket open, or the program would not see this process die.
connection = socket.socket(fileno=os.dup(0))
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

with contextlib.suppress(ConnectionError), connection.makefile("rwb") as stream:
    stream.write(wire.GREETING)
    stream.flush()
    session = Session()
    while request := wire.receive(stream):
        wire.send(stream, session.serve(request))
os._exit(0)  # tearing torch down would keep the program's output pipes open for nothing
