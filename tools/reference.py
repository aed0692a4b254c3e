"""Makes the pages of docs/reference/ while MkDocs builds the manual. mkdocstrings fills them in from the docstrings.

mkdocs.yml names this file twice: as a hook, for `on_files`, and as an extension of Griffe, which reads the source.
"""

import enum
import fnmatch
import importlib
import inspect
import itertools
import pkgutil

import griffe
from mkdocs.structure.files import File

import treadle as wp
from treadle import _exports
from treadle._core import errors, library
from treadle._core.settings import option
from treadle._core.types import annotations, scalars
from treadle._core.types.missing import Missing

# The pages for `treadle` itself: a title, the pages that explain the subject, and its modules in `_core`.
# A name goes to the page with the longest match.
SUBJECTS = {
    "kernels": ("Kernels and launches", "language arrays", "runtime.launch frontend errors library.tiles"),
    "arrays": ("Arrays", "arrays", "runtime.arrays runtime.launch.indexed_arrays runtime.launch.mapping"),
    "values": ("Types and constants", "language math", "types utils.functions"),
    "gradients": (
        "Gradients",
        "gradients",
        "runtime.tape autograd frontend.custom_gradients frontend.forward_mode frontend.expressions",
    ),
    "spatial": ("Meshes, textures and volumes", "geometry textures volumes", "accel fields library.geometry treadle"),
    "devices": ("Devices and graphs", "arrays cuda", "runtime.devices runtime.graphs"),
    "cuda": ("CUDA", "cuda launch-config", "runtime.cuda settings.launch"),
    "interop": ("Other libraries and export", "interop export", "interop aot alias"),
    "tools": (
        "Inspection, timing and logs",
        "debugging settings",
        "settings utils.timing runtime.cache runtime.diagnostics runtime.devices.tracking runtime.launch.inspection",
    ),
}

# Members that have no underscore because other parts of Treadle call them. They are not for users.
INTERNAL = {
    "*": "accepts annotation fields holds_objects is_users_subclass problems reachable_arrays step_detail type_class",
    **dict.fromkeys(("Bvh", "Mesh"), "build_at_once is_built_at_once build fit"),
    **dict.fromkeys(("grad", "hessian", "jacobian", "jvp"), "[a-z]*"),
    "array": "span",
    "Device": "allocate* clear_with copy fill block_width build new_program launch recording *_capture capture_*",
    "Function": "is_builtin adj",
    "FunctionMetadata": "of_kernel",
    "Graph": "reads writes",
    "indexedarray": "descriptor",
    "Kernel": "adj can_be_launched infer_argument_types require_concrete lower compiled* keep_values",
    "KernelAttributes": "merged",
    "Launch": "compiled pin reversing",
    "LaunchConfig": "compiler_options for_backward_pass",
    "Module": "register_* concrete_kernels latest_kernels",
    "ModuleBuildOptions": "for_target",
    "Stream": "follow capture_id",
    "Tape": "is_recording overlooks take_over_from before_* after_* reverse_at_once",
    "tile": "size",
}


def packages(package=wp):
    """The modules below `treadle` that users import. The options of `config` have a page of their own."""
    for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if "._" not in found.name and found.name != "treadle.config":
            module = importlib.import_module(found.name)
            if "__all__" in vars(module):
                yield module
            if found.ispkg:
                yield from packages(module)


def names_of(module):
    """Less the packages, the stand-ins for what Treadle lacks, and the built-ins, which builtins.md lists."""
    values = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return [
        name
        for name, value in values.items()
        if not (inspect.ismodule(value) or isinstance(value, Missing) or (module is wp and value is library.find(name)))
    ]


def is_value_type(value):
    """There are a hundred of these, so each gets only a row of a table."""
    return isinstance(value, type) and (annotations.is_composite_type(value) or issubclass(value, scalars.ScalarValue))


def subject_of(name):
    if name in _exports.exported():
        module = _exports.exported()[name][0].removeprefix("treadle._core.")
    else:
        module = "errors" if hasattr(errors, name) else "settings" if hasattr(option, name) else "types"
    matches = [
        (len(prefix), page)
        for page, (_, _, prefixes) in SUBJECTS.items()
        for prefix in prefixes.split()
        if f"{module}.".startswith(f"{prefix}.")
    ]
    if not matches:
        raise LookupError(f"no page of the reference takes wp.{name}; add '{module}' to SUBJECTS")
    return max(matches)[1]


def entries(module, names):
    rows, lines = {}, []
    for name in names:
        spelling = f"wp{module.__name__.removeprefix('treadle')}.{name}"
        if is_value_type(value := getattr(module, name)):
            rows.setdefault(value, []).append(f'<a id="{module.__name__}.{name}"></a>`{spelling}`')
        else:
            label = f"{{heading: {spelling}, toc_label: {spelling}}}"
            lines.append(f"::: {module.__name__}.{name}\n    options: {label}\n")
    table = [f"| {', '.join(spellings)} | {inspect.getdoc(value)} |" for value, spellings in rows.items()]
    return "\n".join([*["## Value types\n\n| Name | Meaning |\n|---|---|", *table, ""] * bool(rows), *lines])


def pages(title_of=str):
    """The text of each page, by its file's name. `title_of` gives the title of another page of the manual."""
    texts, links = {}, {}
    by_subject = itertools.groupby(sorted(names_of(wp), key=subject_of), subject_of)
    for page, names in ((page, list(names)) for page, names in by_subject):
        title, guides, _ = SUBJECTS[page]
        see = ", ".join(f"[{title_of(f'{guide}.md')}](../{guide}.md)" for guide in guides.split())
        texts[f"{page}.md"] = f"# {title}\n\nExplained in: {see}.\n\n{entries(wp, names)}"
        links |= {name: f"{page}.md#treadle.{name}" for name in names}
    for module in packages():
        path, names = module.__name__.removeprefix("treadle."), names_of(module)
        texts[f"{path}.md"] = f"# {module.__name__}\n\n{inspect.getdoc(module)}\n\n{entries(module, names)}"
        links |= {f"{path}.{name}": f"{path}.md#{module.__name__}.{name}" for name in names}
    links = {name: f"../builtins.md#wp.{name}" for name in library.names()} | links | {"config": "../settings.md"}
    texts["names.md"] = index(links)
    return texts


def index(links):
    lines = ["# All names"]
    for letter, names in itertools.groupby(sorted(links, key=str.lower), lambda name: name[0].upper()):
        lines += [f"## {letter}", ", ".join(f"[`{name}`]({links[name]})" for name in names)]
    return "\n\n".join(lines)


def on_files(files, config):
    def title_of(page):
        return files.get_file_from_path(page).content_string.partition("\n")[0].removeprefix("# ")

    for name, text in pages(title_of).items():
        files.append(File.generated(config, f"reference/{name}", content=text))


class PublicNames(griffe.Extension):
    """Tells Griffe what the source does not show: the names that load on first use, and docstrings made at run time."""

    def on_package(self, *, pkg, **kwargs):
        for public, (module, name) in _exports.exported().items():
            if name in pkg.modules_collection[module].members:
                pkg.members[public] = griffe.Alias(public, f"{module}.{name}", parent=pkg)
            else:  # Griffe does not follow an assignment to several names.
                pkg.members[public] = griffe.Attribute(public, parent=pkg)
        public = {
            f"{module.__name__}.{name}": getattr(module, name)
            for module in (wp, *packages())
            for name in names_of(module)
            if not is_value_type(getattr(module, name))
        }
        classes = {}
        for path, value in public.items():
            found = pkg.modules_collection[path]
            found = found.final_target if found.is_alias else found
            # An instance of one of Treadle's classes, as `wp.adjoint` is, has the docstring of that.
            is_own = isinstance(value, type) or type(value).__module__.startswith("treadle")
            if not found.docstring and is_own and value.__doc__:
                found.docstring, found.value = griffe.Docstring(value.__doc__, parent=found), None
            if found.is_class:
                classes[found.path] = found, value, found.mro()
        for found, value, bases in classes.values():
            found.bases = [base.name for base in bases if base.path in classes][:1]
            for hidden in itertools.takewhile(lambda base: base.path not in classes, bases):
                for name, member in hidden.members.items():
                    found.members.setdefault(name, griffe.Alias(name, member, parent=found))
            keep_public_members(found, value)


def keep_public_members(found, value):
    patterns = f"{INTERNAL['*']} {INTERNAL.get(found.name, '')}".split()
    for name, member in list(found.members.items()):
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
            del found.members[name]
        elif member.is_function and not member.docstring and name[0] != "_":
            inherited = inspect.getdoc(getattr(value, name))
            member.docstring = inherited and griffe.Docstring(inherited)
    if isinstance(value, enum.EnumType) and found.docstring:
        found.docstring.value += f"\n\nIts members are {', '.join(f'`{name}`' for name in value.__members__)}."
