import sys

if not sys.flags.safe_path:
    del sys.path[0]  # The working directory, which may hold somebody's random.py or zmq.py.

from ._cli import main

main()
