"""Runs someone's script as Python would, and hooks each framework once the script imports it."""

import runpy
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from truetune.doctor.adapters import ADAPTERS
from truetune.doctor.session import Watch


def run_script(watch: Watch, script: Path, args: Sequence[str]) -> BaseException | None:
    """Returns what ended the script, if it did not end well."""
    finder = _AfterImport(watch)
    argv, path = sys.argv, list(sys.path)
    sys.argv, sys.path[:1] = [str(script), *args], [str(script.resolve().parent)]
    error: BaseException | None = None
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as exit:
        error = exit if exit.code else None
    except BaseException as raised:
        error = raised
    finally:
        sys.argv, sys.path[:] = argv, path
        sys.meta_path.remove(finder)
    return error


class _AfterImport(MetaPathFinder):
    """A script may set its devices or its back end first, so no framework is imported for it."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._awaited = {name for name in ADAPTERS if name not in sys.modules}
        for name in [name for name in ADAPTERS if name not in self._awaited]:
            self._install(name)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        self._awaited.remove(name)
        try:
            spec = find_spec(name)
        finally:
            self._awaited.add(name)  # libraries look for a module without importing it
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ in self._awaited:
                self._awaited.remove(module.__name__)
                self._install(module.__name__)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def _install(self, name: str) -> None:
        with self._watch.shield():
            import_module(ADAPTERS[name]).install(self._watch)
