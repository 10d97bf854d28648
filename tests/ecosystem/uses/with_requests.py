import os

import requests

session = requests.Session()


def use():
    return {"body": session.get(f"{os.environ['MOCK_URL']}/requests", params={"q": 1}).json()}
