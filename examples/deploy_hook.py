"""A deploy hook that needs only pyzmq and msgpack: python deploy_hook.py STATE BUNDLE"""

import sys
from pathlib import Path

import msgpack
import zmq

socket = zmq.Context().socket(zmq.REQ)
socket.linger, socket.rcvtimeo = 0, 60_000  # Or ZeroMQ waits for an absent supervisor for ever.
socket.connect(Path(sys.argv[1], "endpoint").read_text())
request = {"v": 1, "id": "1", "op": "deploy"}, {"path": str(Path(sys.argv[2]).absolute())}
socket.send_multipart([msgpack.packb(frame) for frame in request])
header, *payload = map(msgpack.unpackb, socket.recv_multipart())
if not header["ok"]:
    sys.exit("{code}: {message} {remedy}".format(**header["error"]))
print("{generation} is live after {swap_ms} ms".format(**payload[0]))
