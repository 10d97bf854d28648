"""Joins the deciding packages into one `Core`, and takes it through its start and its stop."""
