from joblib import Parallel, delayed


def square(number):
    return number**2


def use():
    return {"squares": Parallel(n_jobs=2)(delayed(square)(each) for each in range(4))}
