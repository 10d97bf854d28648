"""The programs that are swapped. Each system puts its own way to answer a call after `head`."""

import compileall
from dataclasses import dataclass, field

LIBRARIES = "import numpy, httpx, pydantic\n"
MODEL = "class Model(pydantic.BaseModel):\n    name: str\n"
_FUNCTION = """
def function_{0}(items, limit={0}):
    found = {{}}
    for item in items[:limit]:
        found[item] = found.get(item, 0) + 1
    return sorted(found)
"""
_CLASS = """
@dataclasses.dataclass
class Record:
    name: str
    count: int = 0
"""
_MOST_ADDED = 100


@dataclass
class Workload:
    head: str = ""
    lasting: str = ""  # What a preloaded peer runs in its master.
    files: dict = field(default_factory=dict)  # These lie beside the program, and never change.
    settings: str = ""  # genswap.toml
    plugins: int = 1
    adds_imports: bool = False

    def head_after(self, edits):
        """Each added import stays. They go above and below the others in turn."""
        added = [f"import small_{number}\n" for number in range(edits * self.adds_imports)]
        return "".join([*added[::2], self.head, *added[1::2]])

    def install(self, beside, libraries):
        """Write the files that last, with their bytecode, as an installer or a first run would."""
        small = {f"small_{n}.py": _module(n, 5) for n in range(_MOST_ADDED * self.adds_imports)}
        for folder, files in ((beside, self.files), (libraries, small)):
            folder.mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_text(text)
            compileall.compile_dir(folder, quiet=1)


def _module(number, functions):
    return (
        f"import dataclasses\nNUMBER = {number}\n"
        + "".join(map(_FUNCTION.format, range(functions)))
        + _CLASS
    )


def heavy(first="", lasting="", **more):
    return Workload(first + LIBRARIES + MODEL, lasting + LIBRARIES + MODEL, **more)


def own_modules(**more):
    files = {f"lib/part_{number}.py": _module(number, 20) for number in range(100)}
    files["lib/__init__.py"] = "".join(f"from . import part_{number}\n" for number in range(100))
    return Workload("import lib\n", "import dataclasses\n", files, **more)


TINY, HEAVY = Workload(), heavy()
