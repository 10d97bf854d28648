"""The tutorial is followed from an empty folder, with the commands and files that it shows."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from rig import PATIENCE, REPO, Rig

from genswap import Client

PAGE = (REPO / "docs/tutorial.md").read_text()
FOLDER = "/home/ada/hello"
ID = r"\b[0-9a-f]{16}\b"


class Reader(Rig):
    """Does what the page says. As a rig, it also checks that the supervisor ends cleanly."""

    def __init__(self, folder):
        super().__init__(folder)
        self.home = self.folder.resolve() / "hello"
        self.home.mkdir()
        self.client = Client(self.home / ".genswap")
        self.ids = {}  # The real generation ID for each one on the page.
        self.env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def save(self, source):
        """The first line of a file on the page is a comment with its path."""
        self.file(source.splitlines()[0].removeprefix("# "), source, self.home)

    def launch(self, *words):
        with open(self._log, "ab") as log:
            self.process = subprocess.Popen(words, cwd=self.home, env=self.env, stderr=log)

    def type(self, command, shown):
        words = shlex.split(re.sub(ID, lambda id: self.ids[id[0]], command))
        if words[:2] == ["genswap", "run"]:
            self.start(*words)
            return
        done = subprocess.run(
            words,
            cwd=self.home,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE,
        )
        printed = done.stdout.replace(str(self.home), FOLDER)
        match = re.fullmatch(pattern(shown), printed)
        assert match, f"$ {command}\n{printed}\nThe page shows:\n{shown}"
        assert done.returncode == ("DEPLOY_FAILED" in shown), done
        for on_page, real in zip(re.findall(ID, shown), match.groups(), strict=True):
            assert self.ids.setdefault(on_page, real) == real, command


def pattern(shown):
    """Times and IDs may differ from the page's, and a line of `...` stands for any lines."""
    text = re.escape(shown).replace(re.escape("...\n"), r"(?:.*\n)+")
    text = re.sub(r"\d+\\\.\d\\ ms", r"[0-9.,]+ ms", text)
    return re.sub(ID, "([0-9a-f]{16})", text)


def test_the_tutorial(tmp_path):
    reader = Reader(tmp_path)
    try:
        for language, block in re.findall(r"```(\w*)\n(.*?)```", PAGE, re.S):
            assert language in ("python", "console")
            if language == "python":
                reader.save(block)
                continue
            for step in re.split(r"^\$ ", block, flags=re.M)[1:]:
                reader.type(*step.split("\n", 1))
        assert reader.process.wait(PATIENCE) == 0
        assert len(set(reader.ids.values())) == len(reader.ids) == 3
    finally:
        reader.close()
