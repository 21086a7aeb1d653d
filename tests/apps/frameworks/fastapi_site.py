from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, UploadFile, WebSocket
from fastapi.responses import FileResponse, PlainTextResponse, StreamingResponse

from tests.apps.frameworks import STREAM_HEADERS, async_events, digest_of_file


@asynccontextmanager
async def lifespan(app):
    yield {"greeting": "hello"}


app = FastAPI(lifespan=lifespan)


@app.get("/where/{name}")
async def where(name: str, q: str, request: Request):
    assert request.state.greeting == "hello"
    return [name, q, str(request.url.replace(query="")), request.client.host]


@app.post("/upload")
def upload(file: UploadFile):
    return PlainTextResponse(digest_of_file(file.file))


@app.get("/download")
async def download():
    return FileResponse("download")


@app.get("/stream")
async def stream(until: str):
    return StreamingResponse(async_events(until), headers=STREAM_HEADERS)


@app.websocket("/socket")
async def socket(websocket: WebSocket):
    await websocket.accept()
    async for text in websocket.iter_text():
        await websocket.send_text(text.upper())
    print("the socket has closed")
