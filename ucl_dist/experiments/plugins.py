"""A user's plug-in: one Python file, and the local modules that it imports."""

import ast
import importlib
import re
import sys
import sysconfig
import types
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from ucl_dist.experiments import patches
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.storage import digest, read_text, write_text

DEBUGGING = re.compile(r"breakpoint\(\)|import i?pdb|i?pdb\.set_trace\(\)")
_imported: dict[str, tuple[Path, str]] = {}  # the file and the text of each local module that a plug-in has used


@dataclass(frozen=True)
class Plugin:
    """Reading one, to hash or copy it, runs none of its code. Only `load` does."""

    path: Path

    @cached_property
    def files(self) -> dict[str, Path]:
        """Return its files, by their paths within a folder that they can be imported from.

        The plug-in's own comes first.
        """
        found = {self.path.name: self.path}
        roots = [self.path.parent, *_local_folders()]
        unread = [self.path.name]
        while unread:
            name = unread.pop()
            modules = imports_in(_parsed(found[name]), package=Path(name).parent.parts)
            for module in (module for module in modules if module[0] != "ucl_dist"):
                for other, path in _module_files(module, roots).items():
                    if other not in found:
                        found[other] = path
                        unread.append(other)
        return found

    @cached_property
    def package_imports(self) -> list[str]:
        """Return the dotted names that its files import from ucl-dist."""
        names = [
            name for file, path in self.files.items() for name in imports_in(_parsed(path), Path(file).parent.parts)
        ]
        return [".".join(name) for name in names if name[0] == "ucl_dist"]

    @cached_property
    def text_digest(self) -> str:
        return digest({name: read_text(path) for name, path in self.files.items()})

    @cached_property
    def code_digest(self) -> str:
        """Return a hash of the code, without its comments, docstrings and layout, or the plug-in's file name."""
        own, *imported = ((name, _code(path)) for name, path in self.files.items())
        return digest([own[1], dict(imported)])

    def copy_into(self, folder: Path) -> Path:
        """Return the copy of the plug-in's own file, which finds the copies of its modules beside it."""
        home = folder / self.text_digest[:12]
        for name, path in self.files.items():
            if not (home / name).exists():
                write_text(home / name, read_text(path))
        return home / self.path.name

    @property
    def module_name(self) -> str:
        """It follows the text, so that an edited plug-in is a new module and an unchanged one runs once."""
        return f"ucl_dist_plugin_{self.text_digest[:16]}"

    def unload(self) -> None:
        """Let the next `load` run the file again."""
        sys.modules.pop(self.module_name, None)

    def load(self) -> types.ModuleType:
        name = self.module_name
        if name in sys.modules:
            return sys.modules[name]
        self._forget_edited_modules()
        importlib.invalidate_caches()
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(self.path)
        # The folder stays on the path, for imports inside functions.
        if str(self.path.parent) in sys.path:
            sys.path.remove(str(self.path.parent))
        sys.path.insert(0, str(self.path.parent))
        for imported in self.package_imports:  # a patch shows only in a module that was there before it
            for candidate in (imported.rpartition(".")[0] or imported, imported):
                with suppress(ImportError):
                    importlib.import_module(candidate)
        try:
            with patches.watching(self.path, self.code_digest):
                exec(compile(read_text(self.path), self.path, "exec"), module.__dict__)
        except Exception as error:
            del sys.modules[name]
            raise UserError(f"The plug-in {self.path} cannot be imported: {error!r}.") from error
        return module

    def _forget_edited_modules(self) -> None:
        """Python would go on with the old code of a module that has been edited since, as in a notebook."""
        modules = {}
        for file, path in list(self.files.items())[1:]:
            name = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            modules[name] = path, read_text(path)
        if any(_imported.get(name, source) != source for name, source in modules.items()):
            for name in modules:
                sys.modules.pop(name, None)
        _imported.update(modules)


def _parsed(path: Path) -> ast.Module:
    try:
        return ast.parse(read_text(path), str(path))
    except (SyntaxError, ValueError) as error:
        raise UserError(f"The plug-in {path} cannot be imported: {error!r}.") from error


def _code(path: Path) -> str:
    return ast.unparse(without_docstrings(_parsed(path)))


def without_docstrings(tree: ast.Module) -> ast.Module:
    """Remove the lines that change no number: docstrings, and those that enter the debugger."""
    for node in ast.walk(tree):
        for name in ("body", "orelse"):
            lines = getattr(node, name, None)
            if isinstance(lines, list):
                has_docstrings = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
                setattr(node, name, [x for x in lines if not _debugs(x) and not (has_docstrings and _is_docstring(x))])
    return tree


def _is_docstring(line: ast.stmt) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)


def _debugs(line: ast.stmt) -> bool:
    if isinstance(line, ast.If):
        return not line.orelse and all(map(_debugs, line.body))
    return isinstance(line, ast.Expr | ast.Import) and DEBUGGING.fullmatch(ast.unparse(line)) is not None


def imports_in(tree: ast.Module, package: tuple[str, ...]) -> list[list[str]]:
    """Return every dotted name that may be a module, in parts. `package` is the one that the file is in."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = list(package[: len(package) - node.level + 1]) if node.level else []
            base += node.module.split(".") if node.module else []
            names += [[*base, alias.name] for alias in node.names]
    return names


def _module_files(name: list[str], roots: list[Path]) -> dict[str, Path]:
    """Find the files of a module and of the packages that it is in, from the first root that has any."""
    stems = ["/".join(name[:length]) for length in range(1, len(name) + 1)]
    candidates = [file for stem in stems for file in (f"{stem}.py", f"{stem}/__init__.py")]
    for root in roots:
        found = {file: root / file for file in candidates if (root / file).is_file()}
        if found:
            return found
    return {}


def _local_folders() -> list[Path]:
    """Return Python's path, less its own library and the folders that packages are installed in."""
    folders = [Path(entry).absolute() for entry in sys.path]
    return [folder for folder in folders if not _holds_installed_code(folder)]


@cache
def _holds_installed_code(folder: Path) -> bool:
    """A cluster's modules, and `pip install --target`, put such folders anywhere."""
    if folder.is_relative_to(sysconfig.get_path("stdlib")) or folder.name in ("site-packages", "dist-packages"):
        return True
    return any(folder.glob("*.dist-info"))
