"""Tells the user's own modules, which change and hold state, from installed libraries."""

import os
import site
import sys
import sysconfig
from functools import cache
from importlib.util import find_spec
from types import ModuleType


@cache
def library_folders() -> list[str]:
    """Those of curate itself, wherever it is. The training package has stages too, and is found without an import."""
    specs = filter(None, map(find_spec, ("curate", "curate_kernels", "curate_train")))
    return [folder for spec in specs for folder in spec.submodule_search_locations or ()]


@cache
def _installed_roots() -> tuple[str, ...]:
    roots = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(root + os.sep for root in [*roots, *library_folders()])


def is_installed_file(path: str) -> bool:
    return path.startswith(_installed_roots())


def file_of(module: object) -> str | None:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None  # No lazy module is woken.
    return file if isinstance(file, str) else None


def is_installed(module_name: str | None) -> bool:
    if module_name in sys.builtin_module_names:
        return True
    file = file_of(sys.modules.get(module_name or ""))
    return module_name != "__main__" and file is not None and is_installed_file(file)


def own_modules() -> dict[str, ModuleType]:
    """Those that are loaded, except the script and packages with compiled parts."""
    files = {name: file for name, module in list(sys.modules.items()) if (file := file_of(module))}
    files = {name: file for name, file in files.items() if os.path.isabs(file) and not is_installed_file(file)}  # noqa: PTH117
    left_out = {"__main__", *(name.partition(".")[0] for name, file in files.items() if not file.endswith(".py"))}
    modules = {name: sys.modules[name] for name in files if name.partition(".")[0] not in left_out}
    return {name: module for name, module in modules.items() if module.__name__ == name}
