import os

import grpc

channel = grpc.insecure_channel(os.environ["MOCK_GRPC"])


def use():
    return {"answer": channel.unary_unary("/Echo/Shout")(b"hello").decode()}
