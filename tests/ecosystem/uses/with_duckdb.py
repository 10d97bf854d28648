import duckdb

duckdb.sql("CREATE TABLE sales AS SELECT range AS n FROM range(100000)")


def use():
    ((total, draw),) = duckdb.sql("SELECT sum(n), random() FROM sales").fetchall()
    return {"total": total, "fresh": [draw]}
