"""An agent-style host that meets five incidents and survives them: python examples/agent/host.py"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import genswap

HERE = Path(__file__).parent
THROWS = "\n@plugin.cleanup\ndef throw():\n    raise RuntimeError('half way through')\n"
DAWDLES = "\n@plugin.cleanup\ndef dawdle():\n    __import__('time').sleep(60)\n"


def redeploy(client: genswap.Client, bundle: Path, name: str, extra: str = "") -> genswap.Receipt:
    source = (HERE / "plugins" / "model.py").read_text()
    (bundle / "model.py").write_text(source.replace("model 1", name) + extra)
    return client.deploy(bundle)


def take_turn(session: genswap.Session, prompt: str) -> Iterator[str]:
    """Yields the model's tokens as they come. One generation serves all the calls of the turn."""
    with session.hold() as turn:
        turn.emit("message", f"user: {prompt}")
        answer = ""
        for token in turn.stream("model.complete", {"prompt": prompt}):
            answer += token
            yield token
        turn.emit("message", "agent: " + turn.call("model.review", {"answer": answer}))


def run(supervisor: genswap.Supervisor, bundle: Path) -> None:
    with supervisor, supervisor.client() as client:
        session = client.open_session("chat")
        retries = (event.reason for event in client.events() if event.event == "call_retrying")

        old = redeploy(client, bundle, "model 1", THROWS).generation
        tokens = take_turn(session, "hello")
        first = next(tokens)  # The turn is under way.
        redeploy(client, bundle, "model 2", DAWDLES)
        print("1. After a reload with a throwing cleanup, the settings are", client.settings())

        try:
            supervisor.client(generation=old).call("model.complete", {"prompt": "hello"})
        except genswap.PluginBundleStaleError as error:
            print("2. A host on the previous bundle is told at once:", error)

        causes = f"{next(retries)} and {next(retries)}"
        print(f"3. After {causes}, and a redeploy in mid-turn, the tokens are", [first, *tokens])
        print("   The next turn has the new code:", list(take_turn(session, "thanks")))

        job = session.start("shell.run", {"command": "rm -rf build"}, durable=True)
        next(event for event in job.events() if event.kind == "ask")
        job.answer(False)
        supervisor.stop("restart")

    with supervisor, supervisor.client() as client:
        print("4. After a restart, the refused command is still", client.job(job.id).info().state)


def main() -> None:
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as log:
        folder = Path(name)
        bundle = shutil.copytree(HERE / "plugins", folder / "plugins")
        state = folder / "state"
        run(genswap.Supervisor(bundle, state=state, builtins=HERE / "builtins", log=log), bundle)
        log.seek(0)
        warning = next(json.loads(line) for line in log if "drain_budget_exceeded" in line)
        saved = [path.read_text() for path in sorted(state.glob("data/transcript/chat/*"))]
        print(f"5. At the stop, the log named {warning['plugin']} for its {warning['cut'][0]},")
        print("   and the transcript is whole:", *"".join(saved).splitlines(), sep="\n     ")


if __name__ == "__main__":
    main()
