"""Many swaps, to see that nothing grows, with replicas, streams, held turns and canaries in use."""

import time

from .report import Goals, Table
from .scale import family
from .serving import supervisor, versioned, write_plugin

COUNT = "@plugin.tool\ndef count():\n    for _ in range(2000):\n        yield version()\n"
COLUMNS = ["supervisor MiB", "all MiB", "descriptors", "threads", "processes", "state folder KiB"]


def swap(client, bundle, number):
    """A turn and a half-read stream last across each swap. Every second one is a promotion."""
    with client.hold() as turn, turn.stream("app.count") as items:
        assert next(items) == number - 1
        if number % 10 == 0:
            write_plugin(bundle, "app", versioned(-number) + COUNT)
            client.deploy(bundle, canary=1)
            assert client.call("app.version") == -number
            client.discard()
        write_plugin(bundle, "app", versioned(number) + COUNT)
        client.deploy(bundle, canary=0.5 if number % 2 else None)
        if number % 2:
            client.promote()
        assert next(items) == turn.call("app.version") == number - 1
    assert list(client.stream("app.count")) == [number] * 2000


def usage(client, state):
    time.sleep(1)  # The old workers exit, and the spares are made again.
    processes = family(client)
    resident = [each.memory_info().rss / 2**20 for each in processes]
    paths = [path for path in state.rglob("*") if "logs" not in path.parts]
    return [
        round(resident[0], 1),
        round(sum(resident), 1),
        sum(each.num_fds() for each in processes),
        sum(each.num_threads() for each in processes),
        len(processes),
        sum(path.lstat().st_size for path in paths) // 1024,
    ]


def run(folder, quick):
    total, bundle = 250 if quick else 5000, folder / "plugins"
    table, goals = Table(["after swaps", *COLUMNS]), Goals()
    write_plugin(bundle, "app", versioned(0) + COUNT)
    (bundle / "genswap.toml").write_text("plugins.app.replicas = 2")
    with supervisor(folder) as client:
        for number in range(1, total + 1):
            swap(client, bundle, number)
            if number % (total // 5) == 0:
                table.rows.append([number, *usage(client, folder / "state")])
    pairs = zip(table.rows[0][1:], table.rows[-1][1:], strict=True)
    growth = max(last / first for first, last in pairs) - 1
    goals.add(
        f"each is flat over {total:,} swaps, within 5%", f"{growth:.1%} at most", growth <= 0.05
    )
    yield table
    yield goals
