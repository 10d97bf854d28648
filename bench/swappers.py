"""Each system that can swap code, behind one interface, on unix sockets only.

`write` puts a version on disk, `request` asks for the swap, and `connect` gives a function that
makes one call and returns the version that answered.
"""

import contextlib
import http.client
import json
import signal
import socket
import sys
import xmlrpc.client

import msgpack
import zmq

import genswap

from .serving import BIN, running, versioned, write_plugin

WSGI = """
def app(environ, start_response):
    body = b"%d"
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]
"""
# The least that a process manager could run: no framework, and for the tiny case no `site`.
SERVER = """
import _socket, os, sys
if sys.argv[1].isdigit():
    server = _socket.socket(fileno=int(sys.argv[1]))
else:
    server = _socket.socket(_socket.AF_UNIX)
    if os.path.exists(sys.argv[1]): os.unlink(sys.argv[1])
    server.bind(sys.argv[1]); server.listen(64)
server.setblocking(True)
while True:
    fd, _ = server._accept()
    os.read(fd, 1024); os.write(fd, b"HTTP/1.0 200 OK\\r\\n\\r\\n%d"); os.close(fd)
"""


class Genswap:
    def __init__(self, folder, workload, program=(BIN / "genswap",)):
        self.folder, self.workload, self.program, self.edits = folder, workload, program, 0
        workload.install(folder / "plugins", folder / "libraries")
        if workload.settings:
            (folder / "plugins/genswap.toml").write_text(workload.settings)

    def write(self, number):
        head, self.edits = self.workload.head_after(self.edits), self.edits + 1
        for name in ("app", *(f"other_{n}" for n in range(1, self.workload.plugins))):
            write_plugin(self.folder / "plugins", name, versioned(number), head)

    def start(self):
        self._hook = None
        command = [*self.program, "run", "plugins", "--state", "state"]
        return running(command, self.folder, **_finding_libraries(self))

    def request(self, process):
        self.ask("deploy", path=str(self.folder / "plugins"))

    def ask(self, op, **payload):
        if self._hook is None:
            self._hook = _zmq_socket((self.folder / "state" / "endpoint").read_text())
        header = {"v": 1, "id": 1, "op": op}
        self._hook.send_multipart([msgpack.packb(header), msgpack.packb(payload)])
        assert msgpack.unpackb(self._hook.recv_multipart()[0])["ok"]

    def connect(self):
        client = genswap.Client(self.folder / "state")
        return lambda: client.call("app.version")


class _Http:
    source = WSGI

    def __init__(self, folder, workload, preloaded=False):
        self.folder, self.workload, self.edits = folder, workload, 0
        self.lasting = workload.lasting * preloaded
        self.path = str(folder / "app.sock")
        self.python = sys.executable + ("" if workload.head else " -S")
        workload.install(folder, folder / "libraries")

    def write(self, number):
        head, self.edits = self.workload.head_after(self.edits), self.edits + 1
        (self.folder / "app.py").write_text(head + self.source % number)

    def start(self):
        # Python would take a same-second edit for its cached bytecode.
        variables = {"PYTHONDONTWRITEBYTECODE": "1", **_finding_libraries(self)}
        return running(self.command(), self.folder, **variables)

    def request(self, process):
        process.send_signal(signal.SIGHUP)

    def connect(self):
        # A connection per call: a kept one would stay with the old worker, or be cut by it.
        def call():
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(30)
                connection.connect(self.path)
                connection.sendall(b"GET / HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
                reply = b""
                while data := connection.recv(4096):
                    reply += data
            return int(reply.partition(b"\r\n\r\n")[2])

        return call


class Gunicorn(_Http):
    def command(self):
        # What the configuration imports stays in the master, and is forked.
        config = self.lasting + "control_socket_disable = True\n"
        (self.folder / "config.py").write_text(config)
        return [BIN / "gunicorn", "-c", "config.py", "-b", f"unix:{self.path}", "app:app"]


class Granian(_Http):
    def command(self):
        program = self.lasting + "from granian.cli import entrypoint\nentrypoint()"
        # The old worker serves until the new one is up, and is gone before the next swap.
        interval = "0.5" if self.workload.head and not self.lasting else "0.1"
        interval = "0.25" if "lib/__init__.py" in self.workload.files else interval
        options = ["--interface", "wsgi", "--uds", self.path, "--blocking-threads", "1"]
        return [sys.executable, "-c", program, *options, "--respawn-interval", interval, "app:app"]


class Circus(_Http):
    source = SERVER

    def command(self):
        self._control = None
        (self.folder / "circus.ini").write_text(
            f"[circus]\nendpoint = ipc://{self.folder}/control\n"
            f"pubsub_endpoint = ipc://{self.folder}/events\nmulticast_endpoint =\n"
            f"[socket:web]\npath = {self.path}\nfamily = AF_UNIX\n"
            f"[watcher:app]\ncmd = {self.python} app.py $(circus.sockets.web)\n"
            "use_sockets = True\ncopy_env = True\n"
        )
        return [BIN / "circusd", "circus.ini"]

    def request(self, process):
        self._control = self._control or _zmq_socket(f"ipc://{self.folder}/control")
        order = {"id": "1", "command": "reload", "properties": {"name": "app", "waiting": True}}
        self._control.send(json.dumps(order).encode())
        assert json.loads(self._control.recv())["status"] == "ok"


class Supervisord(_Http):
    source = SERVER

    def command(self):
        (self.folder / "supervisord.conf").write_text(
            f"[supervisord]\nnodaemon = true\nchildlogdir = {self.folder}\n"
            f"[unix_http_server]\nfile = {self.folder}/control\n"
            "[rpcinterface:supervisor]\n"
            "supervisor.rpcinterface_factory = supervisor.rpcinterface:make_main_rpcinterface\n"
            f"[program:app]\ncommand = {self.python} app.py {self.path}\nstartsecs = 0\n"
        )
        return [BIN / "supervisord", "-c", "supervisord.conf"]

    def request(self, process):
        transport = _UnixTransport(str(self.folder / "control"))
        api = xmlrpc.client.ServerProxy("http://localhost", transport).supervisor
        # Asking again at once is faster than its own wait, which looks once a second.
        api.stopProcess("app", False)
        while True:
            with contextlib.suppress(xmlrpc.client.Fault):
                if api.getProcessInfo("app")["statename"] == "STOPPED":
                    return api.startProcess("app", False)


class _UnixTransport(xmlrpc.client.Transport):
    def __init__(self, path):
        super().__init__()
        self._link = http.client.HTTPConnection("localhost")
        self._link.sock = socket.socket(socket.AF_UNIX)
        self._link.sock.connect(path)

    def make_connection(self, host):
        return self._link


def _finding_libraries(swapper):
    return (
        {"PYTHONPATH": str(swapper.folder / "libraries")} if swapper.workload.adds_imports else {}
    )


def _zmq_socket(endpoint):
    connection = zmq.Context.instance().socket(zmq.DEALER)
    connection.linger, connection.rcvtimeo = 0, 60_000
    connection.connect(endpoint)
    return connection
