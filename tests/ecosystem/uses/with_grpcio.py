from concurrent.futures import ThreadPoolExecutor

import grpc


def use():
    methods = {"Shout": grpc.unary_unary_rpc_method_handler(lambda text, _: text.upper())}
    handlers = [grpc.method_handlers_generic_handler("Echo", methods)]
    server = grpc.server(ThreadPoolExecutor(1), handlers)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        answer = channel.unary_unary("/Echo/Shout")(b"hello")
    server.stop(None).wait()
    return {"answer": answer.decode()}
