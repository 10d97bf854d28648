"""examples/web, under uvicorn with two workers."""

import json
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from rig import PATIENCE, REPO, until

ADA = {"X-User": "ada"}
TEXT = "Start the new code before you stop the old"


@pytest.fixture(scope="module")
def url(shared_rig):
    rig = shared_rig
    shutil.copytree(REPO / "examples/web", rig.folder, dirs_exist_ok=True)
    uvicorn = [sys.executable, "-m", "uvicorn", "app:app", "--workers", "2"]
    rig.start("--", *uvicorn, "--port", "0", "--no-access-log")
    until(lambda: rig.stderr().count("Application startup complete") == 2, "both workers serve")
    return re.search(r"http://127\.0\.0\.1:\d+", rig.stderr())[0]


def get(url, headers=ADA):
    """Each request has a new connection, which either web worker may take."""
    return httpx.get(url, headers=headers, timeout=PATIENCE, trust_env=False, verify=False)


def words_of(response):
    assert response.status_code == 200
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, end = response.text.removesuffix("\n\n").split("\n\n")
    assert end.startswith("event: end")
    return [json.loads(each.removeprefix("data: ")) for each in events]


@pytest.mark.parametrize("ending", ["", "/words"])
def test_the_user_reaches_the_tool_and_a_tool_error_becomes_a_status(url, ending):
    assert get(f"{url}/notes/2{ending}", {"X-User": "bob"}).status_code == 200
    assert get(f"{url}/notes/2{ending}").status_code == 403
    missing = get(f"{url}/notes/9{ending}")
    assert (missing.status_code, missing.json()["data"]) == (404, {"id": 9})


def test_no_request_fails_and_no_stream_mixes_editions_across_deploys(url, shared_rig):
    seen, is_over = {"read": set(), "stream": set()}, threading.Event()

    def read():
        response = get(f"{url}/notes/1")
        assert (response.status_code, response.json()["text"]) == (200, TEXT)
        return response.json()["edition"]

    def stream():
        words = words_of(get(f"{url}/notes/1/words"))
        assert [each["word"] for each in words] == TEXT.split()
        (edition,) = {each["edition"] for each in words}
        return edition

    def load(request):
        while not is_over.is_set():
            seen[request.__name__].add(request())

    source = (path := shared_rig.bundle / "notes.py").read_text()
    with ThreadPoolExecutor(6) as pool:
        loads = [pool.submit(load, request) for request in (read, stream) * 3]
        try:
            for edition in range(2, 12):
                path.write_text(source.replace("EDITION = 1", f"EDITION = {edition}"))
                shared_rig.deploy()
                assert read() == edition
                until(lambda it=edition: it in seen["stream"] or any(each.done() for each in loads))
        finally:
            is_over.set()
    assert [each.result() for each in loads] == [None] * 6
    assert seen["read"] and seen["stream"] >= set(range(2, 12))
