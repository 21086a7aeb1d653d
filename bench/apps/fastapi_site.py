from fastapi import FastAPI
from fastapi.responses import PlainTextResponse

from bench.apps.bare import BODY

app = FastAPI()


@app.get("/{page:path}")
async def show(page: str) -> PlainTextResponse:
    return PlainTextResponse(BODY)
