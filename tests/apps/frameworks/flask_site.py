import os

from flask import Flask, Response, request, send_file

from tests.apps.frameworks import STREAM_HEADERS, digest_of_file, events

app = Flask(__name__)


@app.get("/where/<name>")
def where(name):
    return [name, request.args["q"], request.base_url, request.remote_addr]


@app.post("/upload")
def upload():
    return digest_of_file(request.files["file"])


@app.get("/download")
def download():
    return send_file(os.path.abspath("download"))


@app.get("/stream")
def stream():
    return Response(events(request.args["until"]), headers=STREAM_HEADERS)
