"""Finding the app that a name such as `module:application` stands for, and what kind it is."""

import ast
import difflib
import functools
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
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
        raise LoadError(
            f"{source} has neither 'application' nor 'app'{_whereabouts(module)}; "
            f"write {source}:NAME"
        )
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
    # Sentry's middleware sets __call__ on the instance. A class's own is for its instances.
    call = target if inspect.isclass(target) else getattr(target, "__call__", target)  # noqa: B004
    is_async = inspect.iscoroutinefunction(target) or inspect.iscoroutinefunction(call)
    try:
        signature = inspect.signature(app)
    except (TypeError, ValueError):
        return "asgi" if is_async else "wsgi"
    if _is_factory(signature):
        raise LoadError(f"{spec} needs no arguments; if it makes the app, write {spec}()")
    if not is_async and _takes(signature, 2):
        return "wsgi"
    if _takes(signature, 3):
        return "asgi"
    raise LoadError(f"{spec} takes neither (environ, start_response) nor (scope, receive, send)")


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
    is_file = source.endswith(".py") or "/" in source
    name = _module_of_file(source) if is_file else source
    if not all(name.split(".")):
        raise LoadError(f"{source!r} is not the name of a module or a file")
    try:
        return _import_file(name, source) if is_file else importlib.import_module(name)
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
    name = name.replace(".", "_")
    while os.path.isfile(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    if sys.path[:1] != [folder]:
        sys.path.insert(0, folder)
    return name.removesuffix(".__init__")


def _import_file(name: str, path: str) -> ModuleType:
    """Import it by name if that finds it, so that the app's own imports get the same module."""
    path = os.path.abspath(path)
    found = importlib.util.find_spec(name)
    if found is not None and found.origin == path:
        return importlib.import_module(name)
    if found is not None:
        name = f"{name}_"  # such as site.py, whose name is taken
    loader = SourceFileLoader(name, path)
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _look_up(module: ModuleType, source: str, dotted: str) -> Any:
    found: Any = module
    for name in dotted.split("."):
        try:
            found = getattr(found, name)
        except AttributeError:
            near = [usual for usual in _USUAL_NAMES if hasattr(found, usual)]
            near = difflib.get_close_matches(name, dir(found), n=1) or near
            hint = f"; did you mean {near[0]!r}?" if near else ""
            raise LoadError(f"{source} has no {dotted!r}{hint}{_whereabouts(module)}") from None
    return found


def _whereabouts(module: ModuleType) -> str:
    """The file shows when another module of the same name was found first."""
    path = getattr(module, "__file__", None)
    return f" (in {path})" if path else ""


def _literal_arguments(expression: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        call = ast.parse(expression, mode="eval").body
        if isinstance(call, ast.Call):
            keywords = {str(word.arg): ast.literal_eval(word.value) for word in call.keywords}
            return [ast.literal_eval(argument) for argument in call.args], keywords
    except (SyntaxError, ValueError):
        pass
    raise LoadError(f"{expression!r} is not a call with literal arguments")


def _is_factory(signature: inspect.Signature) -> bool:
    """Such as create_app(config=None, debug=False), which could be called as a WSGI app."""
    parameters = signature.parameters
    is_wrapper = any(each.kind is each.VAR_POSITIONAL for each in parameters.values())
    is_app = not parameters.keys().isdisjoint({"start_response", "send"})
    return _takes(signature, 0) and not is_wrapper and not is_app


def _takes(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True
