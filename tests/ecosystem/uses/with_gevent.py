from gevent import monkey

monkey.patch_all()

import os  # noqa: E402

import gevent  # noqa: E402
import requests  # noqa: E402
import urllib3  # noqa: E402


def use():
    urllib3.util.create_urllib3_context()  # This recurses for ever if `ssl` was patched too late.
    jobs = [gevent.spawn(requests.get, f"{os.environ['MOCK_URL']}/{n}") for n in range(3)]
    return {"bodies": [job.get().json() for job in jobs]}
