import numpy as np
import onnx.parser
import onnxruntime

MODEL = """
<ir_version: 8, opset_import: ["": 17]>
square (float[N] x) => (float[N] y) { y = Mul(x, x) }
"""
session = onnxruntime.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString())


def use():
    return {"squares": session.run(None, {"x": np.array([2, 3], np.float32)})[0]}
