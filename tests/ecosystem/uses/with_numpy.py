import numpy as np
import numpy.random

np.set_printoptions(precision=2)
np.seterr(divide="raise")


def use():
    matrix = np.random.default_rng(7).random((300, 300))
    return {
        "printed": str(np.array([1 / 3])),
        "divide": np.geterr()["divide"],
        "rank": np.linalg.matrix_rank(matrix @ matrix.T),
        "positive": (matrix > 0).all(),
        "fresh": [np.random.random(), np.random.default_rng().random()],
    }
