"""A factory for each framework, whose app answers POST /echo with the JSON body's `word`."""


def bottle():
    import bottle

    app = bottle.Bottle()
    app.post("/echo")(lambda: bottle.request.json["word"])
    return app


def falcon():
    import falcon

    class Echo:
        def on_post(self, request, response):
            response.text = request.get_media()["word"]

    app = falcon.App()
    app.add_route("/echo", Echo())
    return app


def falcon_asgi():
    import falcon.asgi

    class Echo:
        async def on_post(self, request, response):
            response.text = (await request.get_media())["word"]

    app = falcon.asgi.App()
    app.add_route("/echo", Echo())
    return app


def pyramid():
    from pyramid.config import Configurator
    from pyramid.response import Response

    with Configurator() as config:
        config.add_route("echo", "/echo")
        config.add_view(lambda request: Response(request.json_body["word"]), route_name="echo")
        return config.make_wsgi_app()


def quart():
    from quart import Quart, request

    app = Quart(__name__)

    @app.post("/echo")
    async def echo():
        return (await request.get_json())["word"]

    return app


def litestar():
    from litestar import Litestar, post

    @post("/echo", status_code=200)
    async def echo(data: dict[str, str]) -> str:
        return data["word"]

    return Litestar([echo])
