"""Servers on loopback. The one for HTTP keeps what is PUT, and answers a POST as a chat model."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self._answer(self.server.kept.get(self.path, json.dumps({"path": self.path}).encode()))

    def do_PUT(self):
        self.server.kept[self.path] = self._body()
        self._answer(b"")

    def do_POST(self):
        asked = json.loads(self._body())["messages"][-1]["content"]
        message = {"role": "assistant", "content": asked.upper()}
        self._answer(json.dumps({"choices": [{"index": 0, "message": message}]}).encode())

    def log_message(self, *_):
        pass

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def _answer(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextlib.contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.kept = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextlib.contextmanager
def serving_grpc():
    import grpc  # `make test` collects this file, and lacks the library.

    methods = {"Shout": grpc.unary_unary_rpc_method_handler(lambda text, _: text.upper())}
    handlers = [grpc.method_handlers_generic_handler("Echo", methods)]
    server = grpc.server(ThreadPoolExecutor(1), handlers)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(None).wait()
