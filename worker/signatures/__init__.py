"""From a function's annotations to its JSON Schemas, and to the checks on its arguments."""
