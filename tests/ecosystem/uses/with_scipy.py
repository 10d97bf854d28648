from scipy import optimize, stats


def use():
    least = optimize.minimize_scalar(lambda x: (x - 2) ** 2).x
    return {"least": least, "seeded": stats.norm.rvs(random_state=7), "fresh": [stats.norm.rvs()]}
