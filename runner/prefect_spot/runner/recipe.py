"""What it takes to run a job's flow again: where its code is, its parameters, its pool and its budget."""

import ast
import copy
import importlib
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from prefect import Flow
from prefect.blocks.core import Block
from prefect.task_runners import ThreadPoolTaskRunner
from prefect.utilities.collections import visit_collection
from pydantic import Secret, SecretBytes, SecretStr

from prefect_spot.errors import UsageError, unknown
from prefect_spot.pool import Pool
from prefect_spot.shipping.digest import Digester
from prefect_spot.shipping.origins import is_importable, project_root
from prefect_spot.shipping.pickling import pack_flat, unpack_flat
from prefect_spot.store.objects import Store

_KEY = "recipe/what"


@dataclass(frozen=True)
class Recipe:
    """A target is found again by `address`, so that a resume runs today's code, or else kept by value."""

    name: str
    address: str | None  # "module:name", where the module may be `__main__`
    by_value: bytes | None = field(repr=False)
    parameters: bytes | None = field(repr=False)
    pool: str | dict[str, Any] | None = field(repr=False)
    code: str
    folder: str = field(default_factory=os.getcwd)
    search_path: list[str] = field(default_factory=lambda: [str(Path(each).resolve()) for each in sys.path])
    argv: list[str] = field(default_factory=lambda: list(sys.argv), repr=False)
    script: str | None = None
    lacks_env: bool = False

    def enter(self) -> None:
        """Makes this process like the one that the job came from."""
        with suppress(OSError):
            os.chdir(self.folder)
        sys.path[:] = list(dict.fromkeys([*self.search_path, *sys.path]))
        sys.argv = list(self.argv)
        sys.modules["__main__"] = main = ModuleType("__main__")
        if self.script:
            main.__file__ = self.script

    def target(self) -> Any:
        if self.by_value:
            return unpack_flat(self.by_value)
        if self.address is None:
            raise UsageError(
                f"{self.name} is defined inside a function or a notebook, so its code cannot be found again; "
                "define it at the top of a module, or start it with submit()"
            )
        module, _, name = self.address.partition(":")
        return load(str(self.script) if module == "__main__" else module, name, as_main=module == "__main__")

    def arguments(self) -> dict[str, Any]:
        if self.parameters is None:
            raise UsageError(
                f"the parameters of {self.name} were not stored, since one is a secret or cannot be pickled; "
                "pass a saved block or its name instead, and start the job again"
            )
        return dict(unpack_flat(self.parameters))

    def save(self, store: Store, parameters: Mapping[str, Any]) -> None:
        """Stores it without secrets."""
        pool, lacks_env = self.pool, self.lacks_env
        if isinstance(pool, dict):
            env = {name: value for name, value in pool.get("env", {}).items() if value.startswith("{{")}
            pool, lacks_env = pool | {"env": env}, env != pool.get("env", {})
        safe = replace(self, parameters=_without_secrets(parameters), pool=pool, lacks_env=lacks_env)
        store.write(_KEY, [pickle.dumps(vars(safe))])

    @classmethod
    def read(cls, store: Store) -> "Recipe | None":
        return cls(**pickle.loads(store.read(_KEY)[0])) if _KEY in store.keys("recipe") else None


def recipe_for(target: Callable[..., Any], pool: Pool | str | None, *, may_copy: bool) -> Recipe:
    """With `may_copy`, what cannot be imported as it is goes by value, a script's code too."""
    fn = getattr(target, "fn", target)
    module, qualname = str(getattr(fn, "__module__", "")), getattr(fn, "__qualname__", "")
    script = getattr(sys.modules["__main__"], "__file__", None)
    try:
        found: Any = reduce(getattr, qualname.split("."), sys.modules[module])
    except (AttributeError, KeyError):
        found = None
    is_found = found is target or (not may_copy and getattr(found, "fn", None) is fn)
    is_loadable = is_importable(module) or (module == "__main__" and bool(script) and not may_copy)
    address = f"{module}:{qualname}" if is_found and is_loadable else None
    name = getattr(target, "name", None) or qualname
    recipe = Recipe(
        name=name,
        address=address,
        by_value=_by_value(name, target) if may_copy and not address else None,
        parameters=None,
        pool=pool_fields(pool) if isinstance(pool, Pool) else pool,
        code=Digester().digest(fn),
        script=script and str(Path(script).resolve()),
    )
    root = project_root(module)
    return replace(recipe, search_path=[*recipe.search_path, str(root)]) if root else recipe


def pool_fields(pool: Pool) -> dict[str, Any]:
    return {name: getattr(pool, name) for name in Pool.model_fields}


def load(where: str, name: str, *, as_main: bool = False) -> Any:
    """A name from a file or a module. A flow that the file calls as it loads is not run."""

    class Loaded(BaseException): ...

    is_file = where.endswith(".py")
    file = Path(where).expanduser().resolve()
    if is_file and not file.is_file():
        raise UsageError(f"{where}: there is no such file; give the path of the file that defines {name}")
    if not is_file:
        module = _imported(where)
    else:
        sys.path.insert(0, str(file.parent))
        is_named = file.stem.isidentifier() and file.stem not in sys.modules and not as_main
        module = sys.modules[file.stem if is_named else "__main__"] = ModuleType(
            file.stem if is_named else "__main__"
        )
        module.__file__ = str(file)
        tree = ast.parse(file.read_bytes(), file)
        tree.body = [each for each in tree.body if not _is_main_guard(each)]
        with patch.object(Flow, "__call__", side_effect=Loaded), suppress(Loaded):
            exec(compile(tree, file, "exec", dont_inherit=True), vars(module))
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        flows = [each for each, value in vars(module).items() if isinstance(value, Flow)]
        cause = unknown("flow", name, flows) if flows else f'"{name}" is not there, nor is any flow; add one'
        raise UsageError(f"{where}: {cause}") from None


def _imported(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(f"{module}: {error}; install it, or give a file, as in flows.py:name") from None


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "'__main__'" in ast.unparse(statement.test)


def _by_value(name: str, target: Any) -> bytes:
    if isinstance(target, Flow):  # its pool's env must not be stored with it
        target = copy.copy(target)
        target.task_runner = ThreadPoolTaskRunner()
    try:
        return pack_flat(target)
    except Exception as error:
        raise UsageError(f"{name} cannot be pickled ({error}); define it at the top of a module") from None


def _without_secrets(parameters: Mapping[str, Any]) -> bytes | None:
    def as_reference(value: object) -> object:
        if isinstance(value, Block) and value._block_document_id:
            return {"$ref": str(value._block_document_id)}  # which a flow loads again by itself
        if isinstance(value, Secret | SecretStr | SecretBytes):
            raise ValueError
        return value

    try:
        return pack_flat(visit_collection(dict(parameters), as_reference, return_data=True))
    except Exception:
        return None
