"""CPU per request. Each case differs in one way from a bare app on 32 kept connections."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bench import saturation
from bench.case import Case, Target, Trial, cheaper, faultless
from bench.servers import Interface, Protocol, Setup
from bench.wrk import Load

KB64, MB10 = 65536, 10_000_000
STREAM = (
    "20 pieces of 1 KB, with no stated length. "
    "wrk counts a body that ends by closing the connection as an error."
)
MIXED = "The request headers come in 20 different orders, at random."
BASE = Load()
FEW = Load(connections=4)  # With large bodies, requests cut off at the end would skew the count.

# gevent is gunicorn's cheapest WSGI worker for quick apps, bare or Flask, ahead of gthread.
PEERS = {
    "wsgi": ("gunicorn-gevent", "granian", "uwsgi"),
    "asgi": ("gunicorn-asgi", "uvicorn", "granian"),
}
MAINSTREAM = {"wsgi": ("gunicorn", "gunicorn-gevent"), "asgi": ("gunicorn-asgi", "uvicorn")}


def for_server(server: str, setup: Setup) -> Setup:
    """The same work, done in the way that suits this server best."""
    setup = replace(setup, server=server)
    if server == "granian" and setup.threads == 1 and not (setup.nginx and setup.kept):
        # Of 1 to 32 blocking threads, 8 cost the least, but 1 does on nginx's kept connections.
        setup = replace(setup, threads=8)
    if not setup.nginx or server == "fpm":
        return setup
    if server == "uwsgi":
        return replace(setup, nginx="uwsgi", kept=False)
    if server == "php-fpm":
        return replace(setup, nginx="fastcgi", kept=False)  # A kept connection pins a worker.
    return replace(setup, nginx="http")


def case(
    name: str,
    about: str,
    setup: Setup,
    load: Load | Trial = BASE,
    *,
    targets: Sequence[Target] = (),
    best: tuple[float, float] | None = (0.8, 1),
    peers: Sequence[str] = (),
    beside: Sequence[str] = (),
    rounds: int = 3,
    seconds: float = 0.6,
) -> Case:
    """`best` is the must and the aim against the best peer. `beside` adds rows with no target."""
    peers = peers or PEERS[setup.interface]
    targets = [*targets, *([cheaper(peers, *best)] if best else []), faultless("fpm")]
    rivals = [rival for target in targets for rival in target.rivals]
    setups = {server: for_server(server, setup) for server in ("fpm", *peers, *rivals, *beside)}
    trial = saturation.requests(load) if isinstance(load, Load) else load
    return Case(name, about, setups, trial, targets, rounds, seconds)


def headline() -> Iterator[Case]:
    yield case(
        "wsgi",
        "A bare WSGI app, 100 B responses, 32 kept connections, one worker.",
        Setup(),
        targets=[cheaper(["granian"], 1.5, 2), cheaper(["gunicorn"], 8, 12)],
        best=None,
        beside=["granian-1-thread", "bjoern", "fastpysgi"],
        rounds=5,
        seconds=1,
    )
    yield case(
        "asgi",
        "A bare ASGI app, 100 B responses, 32 kept connections, one worker.",
        Setup(interface="asgi"),
        targets=[cheaper(["granian", "uvicorn"], 1.8, 2.2)],
        best=None,
        beside=["fastpysgi"],
        rounds=5,
        seconds=1,
    )
    yield case(
        "flask",
        "One Flask view.",
        Setup(app="flask"),
        targets=[cheaper(["gunicorn"], 2, 3)],
        best=(1, 1.2),
        seconds=1,
    )
    yield case(
        "django",
        "One view behind a stock Django project's middleware.",
        Setup(app="django"),
        best=(1, 1.2),
        seconds=1,
    )
    yield case(
        "fastapi",
        "One async FastAPI view.",
        Setup(app="fastapi", interface="asgi"),
        best=(1, 1.2),
        seconds=1,
    )


def behind_nginx(interface: Interface) -> Iterator[Case]:
    # nginx cannot keep a connection in the uwsgi protocol.
    routes: list[tuple[str, Protocol, bool]] = [
        ("proxy", "http", True),
        ("proxy", "http", False),
        ("fastcgi", "fastcgi", True),
        ("fastcgi", "fastcgi", False),
        ("uwsgi", "uwsgi", False),
    ]
    for module, protocol, kept in routes:
        reuse = "kept" if kept else "new"
        versus_uwsgi = interface == "wsgi" and not kept
        targets = [cheaper(["uwsgi"], 0.65, 1)] if versus_uwsgi else []
        if interface == "wsgi" and protocol == "fastcgi":
            targets.append(cheaper(["php-fpm"], 1.6, 2))
        yield case(
            f"{interface}-nginx-{module}-{reuse}",
            f"Behind nginx by `{module}_pass`, {reuse} connections. Peers use their own protocol; "
            "uWSGI and php-fpm always get new connections.",
            Setup(interface=interface, nginx=protocol, kept=kept),
            targets=targets,
            best=None if versus_uwsgi else (0.8, 1),
        )


def variations(interface: Interface) -> Iterator[Case]:
    bare = Setup(interface=interface)
    upload = replace(bare, app="upload")
    stream = replace(bare, app="stream", size=20_000)
    plain = [
        ("varied", "Response headers that differ each time.", replace(bare, app="varied"), BASE),
        ("headers-3", "3 request headers.", bare, Load(headers=3)),
        ("headers-40", "40 request headers.", bare, Load(headers=40)),
        ("headers-mixed", MIXED, bare, Load(orders=20)),
        ("stream", STREAM, stream, BASE),
        ("access-log", "The access log goes to a file.", replace(bare, access_log=True), BASE),
        ("connections-new", "A new connection for each request.", bare, Load(kept=False)),
        ("connections-1", "One connection.", bare, Load(connections=1)),
        ("workers-8", "8 workers, on the one core.", replace(bare, workers=8), BASE),
    ]
    bodies = [
        ("upload-100b", "100 B request bodies.", upload, Load(body=100)),
        ("upload-64k", "64 KB request bodies.", upload, Load(body=KB64)),
        ("upload-10m", "10 MB request bodies, 4 connections.", upload, replace(FEW, body=MB10)),
        ("download-64k", "64 KB responses.", replace(bare, size=KB64), BASE),
        ("download-10m", "10 MB responses, 4 connections.", replace(bare, size=MB10), FEW),
    ]
    for name, about, setup, load in plain:
        yield case(f"{interface}-{name}", about, setup, load)
    # Longer rounds, so that making the connections counts for little.
    many = Load(connections=1000)
    yield case(f"{interface}-connections-1000", "1,000 connections.", bare, many, seconds=1.5)
    for name, about, setup, load in bodies:
        level = cheaper(MAINSTREAM[interface], 1)
        yield case(f"{interface}-{name}", about, setup, load, targets=[level])


CASES = [
    *headline(),
    *behind_nginx("wsgi"),
    *variations("wsgi"),
    case(
        "wsgi-threads",
        "One worker with 4 threads.",
        Setup(threads=4),
        targets=[cheaper(["gunicorn-gthread"], 1)],
        peers=["gunicorn-gthread", "granian", "uwsgi"],
    ),
    *behind_nginx("asgi"),
    *variations("asgi"),
    case(
        "asgi-websocket",
        "Echo of 100 B messages on 32 WebSockets, uncompressed. A message counts as a request.",
        Setup(app="echo", interface="asgi"),
        saturation.messages,
        targets=[cheaper(MAINSTREAM["asgi"], 1)],
    ),
]
