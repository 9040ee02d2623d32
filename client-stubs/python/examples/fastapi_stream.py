"""A FastAPI service that streams a model's answer as text, and stops it if the caller hangs up.

The decoupled model `repeat` stands in for a language model. A negative count has no end.

    pip install fastapi uvicorn
    uvicorn fastapi_stream:app
    curl --no-buffer 'localhost:8000/generate?count=-1'
"""

import contextlib
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse

import tensorlease
from tensorlease import aio


@contextlib.asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, aio.Model]]:
    async with aio.connect(name="web", wait=10) as client:
        yield {"model": await client.model("repeat")}


app = FastAPI(lifespan=lifespan)


@app.get("/generate")
async def generate(request: Request, count: int) -> StreamingResponse:
    model: aio.Model = request.state.model

    async def text() -> AsyncIterator[str]:
        # When the caller hangs up, the task that reads this is cancelled, which stops the model.
        try:
            async for part in model.stream({"COUNT": [count]}):
                yield f"token {part['INDEX'].item()}\n"
        except tensorlease.Error as error:
            yield f"error: {error}\n"  # The status has been sent already.

    return StreamingResponse(text(), media_type="text/plain")
