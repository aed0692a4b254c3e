"""The functions of an export that make meshes, BVHs and hash grids.

They launch the kernels of `accel/`, which are exported with them. The files of c/ only allocate, and launch in order.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import treadle as wp
from treadle._core.accel import bvh, fitting, hash_grid, mesh, morton, packing, splitting, tasks, tree
from treadle._core.aot.c_parameters import Role, c_type, flatten
from treadle._core.aot.c_text import Definitions, braces
from treadle._core.aot.c_wrappers import Function, build_table, define_function
from treadle._core.aot.embedding import Embedder, Launches
from treadle._core.errors import ArgumentValueError
from treadle._core.library.geometry import records
from treadle._core.library.geometry.nodes import Node
from treadle._core.library.geometry.sides import Dipole
from treadle._core.library.geometry.triangles import Triangle
from treadle._core.runtime.launch.kernels import Kernel
from treadle._core.types import layout
from treadle._core.types.annotations import ArrayType, is_composite_type
from treadle._core.types.structs import Struct
from treadle._core.utils import radix

_POINTS, _INTEGERS, _ID = ArrayType(wp.vec3, 1), ArrayType(wp.int32, 1), {"id": wp.uint64}
_GRID_POINTS = {"points": _POINTS, "radius": wp.float64, "groups": _INTEGERS}
_TREE_OPTIONS = {"groups": _INTEGERS, "leaf_size": wp.int32}
_DEFAULTS = {"velocities": None, "groups": None, "leaf_size": 0, "support_winding_number": False}
_FREE = _ID, "On CUDA it first waits for the device."

# The parameters and the comment of each function, by the kind of object and what is done to it.
_FUNCTIONS: dict[str, dict[str, tuple[Mapping[str, Any], str]]] = {
    "mesh": {
        "create": (
            {
                "points": _POINTS,
                "indices": _INTEGERS,
                "velocities": _POINTS,
                **_TREE_OPTIONS,
                "support_winding_number": wp.bool,
            },
            "As wp.Mesh. Its tensors but the groups are shared, and must outlive it. A leaf_size of 0 is the default.",
        ),
        "refit": (_ID, "Takes up changes to the contents of the mesh's points."),
        "free": _FREE,
    },
    "bvh": {
        "create": (
            {"lowers": _POINTS, "uppers": _POINTS, **_TREE_OPTIONS},
            "As wp.Bvh. Its tensors are shared, and must outlive it. A leaf_size of 0 is the default.",
        ),
        "refit": (_ID, "Takes up changes to the contents of the corners. The tree keeps its shape."),
        "rebuild": (_ID, "As a refit, but with a new shape, which makes queries quicker after large changes."),
        "free": _FREE,
    },
    "hash_grid": {
        "create": (
            {"dims": wp.vec3i, **_GRID_POINTS},
            "As wp.HashGrid and its build, with cells of the width `radius`.",
        ),
        "rebuild": (_ID | _GRID_POINTS, "Sorts other points, of any number, into the grid."),
        "free": _FREE,
    },
}
_RECORDS: dict[str, Any] = {"bvh": records.TreeRecord, "mesh": records.MeshRecord, "hash_grid": records.GridRecord}
_ELEMENTS = (Node, Triangle, Dipole, tasks.Draft, tasks.Task, tasks.Visit)


def _checked_kinds(geometry: Any) -> list[str]:
    kinds = [geometry] if isinstance(geometry, str) or not isinstance(geometry, Collection) else list(geometry)
    for kind in kinds:
        if not isinstance(kind, str) or kind not in _FUNCTIONS:
            raise ArgumentValueError(f'geometry takes "mesh", "bvh" and "hash_grid"; got {kind!r}')
    return [kind for kind in _FUNCTIONS if kind in kinds]


def define_geometry(
    definitions: Definitions, prefix: str, geometry: Any, embedders: Sequence[Embedder]
) -> list[Function]:
    kinds = _checked_kinds(geometry)
    definitions.macros |= {
        **{"ADDRESS_BITS": records.ADDRESS_BITS, "RECORD_SIZE": records.RECORD_SIZE, "DIGIT_BITS": radix.DIGIT_BITS},
        **{"MOST_ITEMS": tree.MOST_ITEMS, "CURVE_BITS": 3 * morton.BITS_PER_AXIS, "MESH_LEAF_SIZE": mesh.LEAF_SIZE},
        "SORT_CHUNKS": braces([radix.CPU_CHUNKS, radix.GPU_CHUNKS]),
        "TREE_TASKS": braces([tree.CPU_TASKS, tree.GPU_TASKS]),
        "GRID_CHUNKS": braces([hash_grid.CPU_CHUNK, hash_grid.GPU_CHUNK]),
    }
    has_trees, texts = kinds != ["hash_grid"], definitions.texts
    definitions.include("objects.c")
    texts.append(f"enum {braces(f'{t.cls.__name__.upper()}_BYTES = {layout.size_of(t)}' for t in _ELEMENTS)};")
    structs: list[Any] = [records.SpreadRecord, *_RECORDS.values()]
    texts += [_struct(t.cls.__name__, t.fields) for t in structs]
    texts += [_sealing(kind) for kind in dict.fromkeys([*kinds, *["bvh"] * has_trees])]
    for name, kernel in _kernels(kinds):
        texts.append(_launcher(definitions, name, kernel, embedders))
    signatures = [(kind, action, *signature) for kind in kinds for action, signature in _FUNCTIONS[kind].items()]
    texts += [
        _struct(f"{kind}_{action}".title().replace("_", ""), types)
        for kind, action, types, _ in signatures
        if types != _ID
    ]
    for part in ("sorting", *["trees"] * has_trees, *kinds):
        definitions.include(f"{part}.c")
    functions = []
    for kind, action, types, note in signatures:
        work, run = "free_object" if action == "free" else f"{action}_{kind}", definitions.new_name("run")
        target = (
            "run_on_device(call"
            if action == "create"
            else f'run_on_object(call, "{kind.replace("_", " ")}", sealed_{kind}'
        )
        texts.append(f"static TreadleStatus {run}(Launch* call) {{ return {target}, {work}); }}")
        name = f"{kind}_{action}"
        parameters = flatten(name, types, _DEFAULTS)
        functions.append(
            define_function(definitions, prefix, name, [note], parameters, embedders, run, action == "create")
        )
    return functions


def _kernels(kinds: Collection[str]) -> Iterator[tuple[str, Kernel]]:
    """With their names in C, after `run_`."""

    def overload(kernel: Kernel, **dtypes: Any) -> Kernel:
        types = kernel.parameters | {name: ArrayType(dtype, 1) for name, dtype in dtypes.items()}
        return kernel.add_overload(list(types.values()))

    def sorting(key: Any) -> Iterator[tuple[str, Kernel]]:
        yield f"count_{key.__name__}", overload(radix.count_chunks, keys=key)
        yield f"move_{key.__name__}", overload(radix.move_chunks, keys=key, values=wp.uint32)

    plain = [radix.accumulate_counts]
    if "mesh" in kinds or "bvh" in kinds:
        yield from sorting(wp.int64)
        plain += [morton.bound_centres, morton.encode, morton.pair_keys, morton.unpair_keys]
        plain += [splitting.split_level, packing.add_sizes, packing.pack]
    if "mesh" in kinds:
        yield from {"gather_faces": mesh.gather_boxes, "fit_mesh": mesh.fit_level}.items()
        plain.append(fitting.fit_dipoles)
    if "bvh" in kinds:
        yield from {"gather_boxes": bvh.gather_boxes, "fit_bvh": bvh.fit_level}.items()
    if "hash_grid" in kinds:
        yield from sorting(wp.int32)
        plain += [hash_grid.order_by_group, overload(hash_grid.find_cells, points=wp.vec3)]
        plain += [hash_grid.index_rows, hash_grid.gather_groups]
    yield from ((kernel.__name__, kernel) for kernel in plain)


def _launcher(definitions: Definitions, name: str, kernel: Kernel, embedders: Sequence[Embedder]) -> str:
    rows = {}
    for embedder in embedders:
        lowered, options = kernel.lower(embedder.target)
        options["verify_fp"] = False
        code = embedder.add(lowered, options, Launches(1, are_plain=True)).code
        rows[embedder.target] = (1, (), *[0] * 5, (options["block_dim"], 1, 1), code)
    parameters = flatten(name, kernel.parameters)
    declared = (x.declaration() if x.role is Role.VALUE else f"Array {x.c_name}" for x in parameters)
    definitions.at_least("MOST_ARGUMENT_BYTES", parameters[-1].end)
    lines = [
        f"static TreadleStatus run_{name}(const Launch* call, int64_t threads, {', '.join(declared)}) {{",
        f"    char arguments[{parameters[-1].end}] = {{0}};",
        *(
            f"    memcpy(arguments + {x.offset}, {'&' * bool(x.ndim)}{x.address()}, {x.end - x.offset});"
            for x in parameters
        ),
        f"    return start_builder(call, {build_table(definitions, rows)}, threads, arguments, sizeof arguments);",
        "}",
    ]
    return "\n".join(lines)


def _struct(name: str, fields: Mapping[str, Any]) -> str:
    def member(name: str, t: Any) -> str:
        if isinstance(t, Struct | ArrayType):
            return f"{t.cls.__name__ if isinstance(t, Struct) else 'Array'} {name};"
        return f"{c_type(layout.scalar_type_of(t))} {name}{f'[{t._length_}]' * is_composite_type(t)};"

    members = (f"    {member(*field)}" for field in fields.items())
    return "\n".join(["typedef struct __attribute__((may_alias)) {", *members, f"}} {name};"])


class _Expression(str):
    """C, which the operators that `records.seal` uses make more of."""

    def _with(self, operator: str, number: Any) -> "_Expression":
        return _Expression(f"({self} {operator} {number:#x}ull)")

    def __mul__(self, number: Any) -> "_Expression":
        return self._with("*", number)

    def __rshift__(self, number: int) -> "_Expression":
        return self._with(">>", number)

    def __and__(self, number: int) -> "_Expression":
        return self._with("&", number)

    def __xor__(self, number: int) -> "_Expression":
        return self._with("^", number)


def _sealing(kind: str) -> str:
    on_cpu, on_cuda = (records.seal(_Expression("low_bits"), _RECORDS[kind], is_cpu) for is_cpu in (True, False))
    return (
        f"static uint64_t sealed_{kind}(uint64_t low_bits, bool is_cpu) {{\n"
        f"    return (is_cpu ? {on_cpu} : {on_cuda}) << TREADLE_ADDRESS_BITS | low_bits;\n}}"
    )
