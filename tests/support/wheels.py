"""Packages for the real uv to install, with no network."""

import base64
import hashlib
import inspect
import zipfile
from pathlib import Path

USES_SAMPLE = "import sample\n@plugin.tool\ndef which(): return sample.VERSION\n"


def write_wheel(folder, number, source=None):
    """The package `sample` in the version `number`."""
    info = f"sample-{number}.dist-info"
    files = {
        "sample/__init__.py": "from .inner import VERSION\n",
        "sample/inner.py": source or f"VERSION = {number}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: sample\nVersion: {number}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = f"{info}/RECORD,,\n"
    for name, text in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode()
        record += f"{name},sha256={digest.rstrip('=')},{len(text)}\n"
    path = Path(folder, f"sample-{number}-py3-none-any.whl")
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in {**files, f"{info}/RECORD": record}.items():
            wheel.writestr(name, text)
    return path


def write_project(rig, folder, value):
    """A source folder of `sample`, whose metadata stays the same whatever its code says."""
    backend = "import base64, hashlib, zipfile\nfrom pathlib import Path\n"
    backend += inspect.getsource(write_wheel)
    backend += "def build_wheel(target, config_settings=None, metadata_directory=None):\n"
    backend += "    return write_wheel(target, 1, Path('inner.py').read_text()).name\n"
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    if not folder.exists():
        rig.file("backend.py", backend, folder)
        rig.file("pyproject.toml", system + '[project]\nname = "sample"\nversion = "1"', folder)
    rig.file("inner.py", f"VERSION = {value!r}\n", folder)


def write_index(folder, *numbers):
    """Returns its URL."""
    names = [write_wheel(folder / "sample", number).name for number in numbers]
    (folder / "sample/index.html").write_text("".join(f'<a href="{it}">{it}</a>' for it in names))
    return folder.as_uri()


def offline_settings(rig):
    """Variables under which the default index has `sample` in the versions 1 and 2."""
    url = write_index(rig.folder / "index", 1, 2)
    rig.file("uv.toml", f'[[index]]\nurl = "{url}"\ndefault = true', rig.folder)
    return {
        "UV_CONFIG_FILE": str(rig.folder / "uv.toml"),
        "UV_CACHE_DIR": str(rig.folder / "cache"),
    }
