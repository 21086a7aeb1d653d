"""Requests like a browser's, no two alike."""

import random

SECTIONS = ("products", "articles", "users", "api/v2/orders", "search", "account/settings")
AGENTS = (
    "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0",
    "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 Chrome/126.0.0.0 Safari/537.36",
    "Mozilla/5.0 (iPhone; CPU iPhone OS 17_5 like Mac OS X) AppleWebKit/605.1.15 Mobile/15E148",
)
LANGUAGES = ("en-US,en;q=0.9", "de-DE,de;q=0.8,en;q=0.5", "pt-BR,pt;q=0.9", "ja,en;q=0.7")


def some_path() -> str:
    return f"/{random.choice(SECTIONS)}/{random.randrange(10**6)}"


def request(
    *,
    path: str = "",
    query: str = "",
    headers: int = 10,
    body: int = 0,
    kept: bool = True,
    orders: int = 1,
) -> bytes:
    """A GET, or a POST of `body` bytes, whose two headers come on top of the count.

    Its headers come in one of so many `orders`, as those of different clients do.
    """
    fields = [
        "Host: localhost",
        f"X-Request-Id: {random.getrandbits(128):032x}",
        f"Connection: {'keep-alive' if kept else 'close'}",
        f"Cookie: session={random.getrandbits(128):032x}; cart={random.randrange(1000)}",
        f"User-Agent: {random.choice(AGENTS)}",
        "Accept: text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
        f"Accept-Language: {random.choice(LANGUAGES)}",
        "Accept-Encoding: gzip, deflate, br",
        f"Referer: http://localhost{some_path()}",
        "Sec-Fetch-Mode: navigate",
        *(f"X-Context-{n}: {random.getrandbits(64):016x}" for n in range(10, headers)),
    ][:headers]
    if order := random.randrange(orders):
        random.Random(order).shuffle(fields)
    if body:
        fields += ["Content-Type: application/octet-stream", f"Content-Length: {body}"]
    target = f"{path or some_path()}?{query or f'page={random.randrange(100)}'}"
    lines = [f"{'POST' if body else 'GET'} {target} HTTP/1.1", *fields, "", ""]
    return "\r\n".join(lines).encode() + b"u" * body
