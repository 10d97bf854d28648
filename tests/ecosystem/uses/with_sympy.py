import sympy
from sympy.core.random import random

x = sympy.Symbol("x")


def use():
    return {"integral": str(sympy.integrate(x * sympy.sin(x), x)), "fresh": [random()]}
