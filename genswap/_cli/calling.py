"""`genswap call`: reads a tool's arguments from the command line, and attends to the call."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import msgspec

from .._client.blocking import Call, Client, Stream, Turn
from .._client.steps import Limit, control, limit_of
from ..protocol import errors, text, values
from ..protocol.results import Tool
from . import output
from .options import HOLD_VARIABLE, with_client


def _read_meta(ctx: click.Context, _: object, words: tuple[str, ...]) -> dict[str, str]:
    pairs = [word.partition("=") for word in words]
    if not all(name and sign for name, sign, _ in pairs):
        raise click.BadParameter("Write NAME=VALUE, such as user=ada.")
    return {name: value for name, _, value in pairs}


@click.command()
@click.argument("tool")
@click.argument("arguments", nargs=-1)
@click.option("--generation", "pinned", metavar="ID", help="Run it in this generation, or refuse.")
@click.option("--stream", is_flag=True, help="Print each item of a generator as it comes.")
@click.option(
    "--timeout", type=click.FloatRange(0), metavar="SECONDS", help="End the call after this time."
)
@click.option(
    "--meta",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_read_meta,
    help="Put this in the call's ctx.meta. May be repeated.",
)
@click.option("--durable", is_flag=True, help="Start a job, and print its ID.")
@click.option("--job-key", metavar="KEY", help="With --durable: the same key gives the same job.")
@with_client
def call(
    client: Client,
    tool: str,
    arguments: tuple[str, ...],
    timeout: float | None,
    meta: dict[str, str],
    stream: bool,
    durable: bool,
    job_key: str | None,
    as_json: bool,
) -> None:
    """Call TOOL and print its result.

    ARGUMENTS are NAME=VALUE pairs, or one JSON object, or @FILE or - to read that object from a
    file or from stdin. Progress goes to stderr, asks are put to the terminal, and Ctrl-C cancels.
    """
    if stream and (durable or job_key):
        raise click.UsageError("A job cannot be streamed. Leave out --stream, or --durable.")
    client._hold = os.environ.get(HOLD_VARIABLE) or None
    args = _parse(client, tool, arguments, timeout)
    if stream:
        _print_items(partial(client.stream, tool, args, timeout=timeout, meta=meta), as_json)
        return
    started = None
    try:
        started = client.start(tool, args, timeout=timeout, meta=meta, durable=durable, key=job_key)
        if durable:
            output.json({"id": started.id}) if as_json else output.say(started.id)
            return
        _attend(started)
    except (KeyboardInterrupt, click.Abort):
        if durable:
            raise
        # Without a handle it is our leaving that cancels it.
        if started is None or started.cancel() or started.info().state != "completed":
            raise errors.CallCancelledError("The user cancelled the call.") from None
    result = started.result()
    output.json(result) if as_json else output.result(output.readable(result))


def _print_items(begin: Callable[..., Stream], as_json: bool) -> None:
    try:
        with begin(on_progress=_show, on_ask=_ask) as items:
            for item in items:
                output.json(item) if as_json else output.line(values.as_text(item))
    except (KeyboardInterrupt, click.Abort):
        raise errors.CallCancelledError("The user cancelled the call.") from None


def _show(progress: object) -> None:
    output.say(f"progress: {values.as_text(progress)}", err=True)


def _attend(started: Call) -> None:
    for event in started.events():
        if event.missed:
            output.say(f"({event.missed:,} progress events were dropped)", err=True)
        if event.kind == "progress":
            _show(event.value)
        elif event.kind == "retry":
            when = f"attempt {event.attempt} in {event.delay:.1f} s"
            output.say(f"retry: {when} ({event.reason}): {event.message}", err=True)
        elif event.kind == "ask":
            allow = _ask(event.question)
            with contextlib.suppress(errors.BadRequestError):  # It ended while the user thought.
                started.answer(allow, event.ask_id)


def _ask(asked: object) -> bool:
    question = values.as_text(asked)
    if sys.stdin.isatty():
        return click.confirm(text.printable(question), err=True)
    output.say(f"ask: {question} Declined, since there is no terminal to ask.", err=True)
    return False


def _parse(
    client: Client, tool: str, words: tuple[str, ...], timeout: float | None
) -> dict[str, Any]:
    if len(words) == 1 and (words[0].lstrip("\ufeff \t\r\n")[:1] in "{[@" or words[0] == "-"):
        return _parse_object(words[0])
    pairs = [word.partition("=") for word in words]
    for name, sign, _ in pairs:
        if not (name and sign):
            raise click.UsageError(f"{name!r} is neither NAME=VALUE nor a JSON object.")
    if not pairs:
        return {}
    tools = _tools(client, limit_of(timeout))
    schema = next((each.input_schema for each in tools if each.name == tool), {})
    types = schema.get("properties", {})
    return {name: _parse_value(value, types.get(name)) for name, _, value in pairs}


def _tools(client: Client, limit: Limit | None) -> list[Tool]:
    """Those of the generation that will take the call. Only a hold shows those of a candidate."""
    driver = client._driver
    with contextlib.ExitStack() as stack:
        asker: Client | Turn = client
        if client._generation and not client._hold:
            with contextlib.suppress(errors.BadRequestError):  # An older supervisor has no holds.
                asker = stack.enter_context(driver.run(Turn(client)._take(limit)))
        listing = driver.run(control(driver, asker._header("tools"), limit=limit))
    return msgspec.msgpack.decode(listing, type=list[Tool])


def _parse_value(word: str, schema: Any) -> object:
    """`zip=01234` is a string if the tool takes one, and JSON if it can be."""
    options = schema.get("anyOf", [schema]) if isinstance(schema, dict) else []
    if any(each.get("type") == "string" for each in options):
        return word
    try:
        return json.loads(word)
    except (ValueError, RecursionError):
        return word


def _parse_object(word: str) -> dict[str, Any]:
    try:
        if word == "-":
            word = text.decode(sys.stdin.buffer.read())
        elif word.startswith("@"):
            with open(word[1:], "rb") as file:
                word = text.decode(file.read())
        value = json.loads(word.lstrip("\ufeff"))
    except OSError as error:
        raise click.UsageError(f"{error.filename} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise click.UsageError(
            "The arguments are not UTF-8 or UTF-16. Save them as UTF-8."
        ) from None
    except (ValueError, RecursionError) as error:
        raise click.UsageError(
            f'The arguments are not JSON: {error}. Write \'{{"name": "Ada"}}\' or name=Ada.'
        ) from None
    if not isinstance(value, dict):
        raise click.UsageError('The arguments must be a JSON object, such as {"name": "Ada"}.')
    return value
