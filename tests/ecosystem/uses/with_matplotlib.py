import hashlib
import io

import matplotlib
import matplotlib.pyplot as plt

matplotlib.use("agg")
plt.rcParams["lines.linewidth"] = 4


def use():
    figure, axes = plt.subplots(figsize=(2, 2))
    axes.plot([1, 3, 2])
    axes.set_title("Sales")
    figure.savefig(picture := io.BytesIO(), format="png")
    return {"picture": hashlib.sha256(picture.getvalue()).hexdigest()}
