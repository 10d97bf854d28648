"""A FastAPI application whose logic is a plugin, so that a deploy restarts no web worker.

From this folder, with fastapi and uvicorn installed:

    genswap run plugins -- uvicorn app:app --workers 2
    curl -H 'X-User: ada' localhost:8000/notes/1
    curl -H 'X-User: ada' localhost:8000/notes/1/words
    genswap deploy plugins    # after an edit
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, Header, Path, Request
from fastapi.responses import JSONResponse, StreamingResponse

from genswap import AsyncClient, GenswapError, ToolError

STATUS_OF_KIND = {"not_found": 404, "forbidden": 403}

# Each web worker has a client of its own. `genswap run` has told it where the supervisor is.
client = AsyncClient()


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with client:
        yield


app = FastAPI(lifespan=lifespan)


async def caller(x_user: Annotated[str, Header(max_length=100)]) -> dict[str, str]:
    """A real application would check a session or a token here."""
    return {"user": x_user}


Meta = Annotated[dict[str, str], Depends(caller)]
NoteId = Annotated[int, Path(ge=0, lt=2**63)]


@app.exception_handler(ToolError)
async def answer_expected_failure(request: Request, error: ToolError) -> JSONResponse:
    """Any other error is a bug, which FastAPI logs and answers with 500."""
    body = {"detail": error.message, "data": error.data}
    return JSONResponse(body, STATUS_OF_KIND.get(error.kind, 400))


@app.get("/notes/{id}")
async def read_note(id: NoteId, meta: Meta) -> JSONResponse:
    return JSONResponse(await client.call("notes.read", {"id": id}, meta=meta, timeout=30))


@app.get("/notes/{id}/words")
async def read_aloud(id: NoteId, meta: Meta) -> StreamingResponse:
    words = client.stream("notes.words", {"id": id}, meta=meta, timeout=300)
    # The status goes out before the body, so wait for the first item to know that it is 200.
    first = await anext(words, None)

    async def events() -> AsyncIterator[str]:
        async with words:  # If the browser leaves, this cancels the tool.
            try:
                word = first
                while word is not None:
                    yield f"data: {json.dumps(word)}\n\n"
                    word = await anext(words, None)
            except GenswapError as error:
                yield f"event: failed\ndata: {json.dumps(error.code)}\n\n"
            else:
                yield "event: end\ndata: null\n\n"  # Or a browser would connect again.

    return StreamingResponse(events(), media_type="text/event-stream")
