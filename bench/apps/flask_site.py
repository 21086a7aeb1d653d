from flask import Flask

from bench.apps.bare import BODY

app = Flask(__name__)


@app.get("/<path:page>")
def show(page: str) -> bytes:
    return BODY
