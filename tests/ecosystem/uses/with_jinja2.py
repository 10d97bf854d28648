import jinja2
import yaml

PAGE = jinja2.Environment(autoescape=True).from_string("{{ name }}: {{ prices | sum }}")


def use():
    return {"page": PAGE.render(yaml.safe_load("name: <tea>\nprices: [1, 2]"))}
