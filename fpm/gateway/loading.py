"""Finding the app that a name such as `module:application` stands for, and what kind it is."""

import ast
import difflib
import functools
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from fpm.ipc.messages import Interface

_USUAL_NAMES = ("application", "app")
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class LoadError(Exception):
    """The app cannot serve. The text is for the operator."""


def load(spec: str) -> Callable[..., Any]:
    """The callable named by `module`, `module:name` or `module:factory()`."""
    source, _, expression = spec.partition(":")
    module = _import(source)
    if not expression:
        expression = next((name for name in _USUAL_NAMES if hasattr(module, name)), "")
    if not expression:
        raise LoadError(f"{source} has neither 'application' nor 'app'; write {source}:NAME")
    name, is_call, _ = expression.partition("(")
    found = _look_up(module, source, name.strip())
    if is_call:
        arguments, keywords = _literal_arguments(expression)
        try:
            found = found(*arguments, **keywords)
        except BaseException as error:
            raise LoadError(f"{spec} failed\n{app_traceback(error)}") from None
    if not callable(found):
        raise LoadError(f"{spec} is of type {type(found).__name__}, which cannot be called")
    return found  # type: ignore[no-any-return]


def detect_interface(app: Callable[..., Any], spec: str) -> Interface:
    target = app.func if isinstance(app, functools.partial) else app
    if inspect.iscoroutinefunction(target) or inspect.iscoroutinefunction(type(target).__call__):
        return "asgi"
    try:
        signature = inspect.signature(app)
    except (TypeError, ValueError):
        return "wsgi"
    if _takes(signature, 2):
        return "wsgi"
    if _takes(signature, 3):
        return "asgi"
    hint = f"; if it makes the app, write {spec}()" if _takes(signature, 0) else ""
    raise LoadError(
        f"{spec} takes neither (environ, start_response) nor (scope, receive, send){hint}"
    )


def app_traceback(error: BaseException) -> str:
    """A traceback without the frames of fpm and of the import machinery."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [
        frame
        for frame in summary.stack
        if not frame.filename.startswith((_OWN_FOLDER, "<frozen importlib", importlib.__path__[0]))
    ]
    return "".join(summary.format()).rstrip()


def _import(source: str) -> ModuleType:
    name = _module_of_file(source) if source.endswith(".py") or "/" in source else source
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise LoadError(
                f"there is no module {error.name!r} in {os.getcwd()} or on the import path"
            ) from None
        failure: BaseException = error
    except BaseException as error:
        failure = error
    raise LoadError(f"importing {source} failed\n{app_traceback(failure)}")


def _module_of_file(path: str) -> str:
    """Put the folder above the file's outermost package on the import path."""
    if not os.path.isfile(path):
        raise LoadError(f"there is no file {os.path.abspath(path)}")
    folder, name = os.path.split(os.path.abspath(path).removesuffix(".py"))
    while os.path.isfile(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    sys.path.insert(0, folder)
    return name.removesuffix(".__init__")


def _look_up(module: ModuleType, source: str, dotted: str) -> Any:
    found: Any = module
    for name in dotted.split("."):
        if not hasattr(found, name):
            near = [usual for usual in _USUAL_NAMES if hasattr(found, usual)]
            near = difflib.get_close_matches(name, dir(found), n=1) or near
            hint = f"; did you mean {near[0]!r}?" if near else ""
            raise LoadError(f"{source} has no {dotted!r}{hint}")
        found = getattr(found, name)
    return found


def _literal_arguments(expression: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        call = ast.parse(expression, mode="eval").body
        if isinstance(call, ast.Call):
            keywords = {str(word.arg): ast.literal_eval(word.value) for word in call.keywords}
            return [ast.literal_eval(argument) for argument in call.args], keywords
    except (SyntaxError, ValueError):
        pass
    raise LoadError(f"{expression!r} is not a call with literal arguments")


def _takes(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True
