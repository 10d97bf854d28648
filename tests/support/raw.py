"""A client with nothing of ours: only ZeroMQ and msgpack."""

import msgpack
import zmq


class Raw:
    def __init__(self, state, kind=zmq.DEALER, **options):
        self.socket = zmq.Context.instance().socket(kind)
        self.socket.linger, self.socket.rcvtimeo = 0, 30_000
        for name, value in options.items():
            setattr(self.socket, name, value)
        self.socket.connect((state / "endpoint").read_text())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()

    def send(self, op, *payload, **header):
        self.send_packed(op, *map(msgpack.packb, payload), **header)

    def send_packed(self, op, *frames, **header):
        header = {"v": 1, "id": "1", "op": op, **header}
        self.socket.send_multipart([msgpack.packb(header), *frames])

    def receive(self):
        header, *payload = [msgpack.unpackb(each) for each in self.socket.recv_multipart()]
        return header, payload[0] if payload else None

    def ask(self, op, *payload, **header):
        self.send(op, *payload, **header)
        return self.receive()
