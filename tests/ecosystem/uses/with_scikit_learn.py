import sklearn
from sklearn.datasets import load_iris
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.model_selection import cross_val_score
from sklearn.utils import shuffle

X, Y = load_iris(return_X_y=True)
BOOSTED = HistGradientBoostingClassifier(max_iter=3).fit(X, Y)


def use():
    forest = RandomForestClassifier(5, random_state=7)
    with sklearn.config_context(assume_finite=True):
        scores = cross_val_score(forest, X, Y, cv=2, n_jobs=2)
    return {"scores": scores, "kind": BOOSTED.predict(X[:1])[0], "fresh": [str(shuffle(Y))]}
