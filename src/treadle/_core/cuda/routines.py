"""Library calls: tile products, Cholesky factorisations and triangular solves go to libmathdx, if the options allow.

call tile_matmul(a, b, c)   ->   parallel lane: native cublasdx(a, b, c)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from treadle._core.cuda import mathdx
from treadle._core.cuda.mathdx import DeviceFunction
from treadle._core.cuda.tiles.product_plans import choose_instruction
from treadle._core.ir import I32, Function, Node, Value, scalar_type
from treadle._core.ir.blocks import Routine, TileLayout
from treadle._core.ir.native import Native
from treadle._core.passes.rewriter import Rewriter

# From libmathdx's headers.
_PRECISIONS = {"float16": 3, "float32": 5, "float64": 6}
_COLUMN_MAJOR, _ROW_MAJOR = 0, 1
_PRODUCT, _CHOLESKY, _TRIANGULAR_SOLVE = 0, 2, 4
_UPPER, _LOWER, _LEFT, _NON_UNIT = 0, 1, 0, 1

_WARP = 32
_SWITCHES = {
    "tile_matmul": "enable_mathdx_gemm",
    **dict.fromkeys(("tile_cholesky", "lower_solve", "upper_solve"), "enable_mathdx_solver"),
}

# Slots hold the routine's arguments: a pointer for each tile, and then its scalars. `{0}` is the function.
_PRODUCT_CALL = """\
    {type}* const out = ({type}*)slots[2];
    // A beta of zero means that `out` is not read, and it may hold anything.
    if (float(wp::reinterpret<{type}>(slots[4])) == 0.0f) {{
        for (int k = threadIdx.x; k < {rows} * {columns}; k += blockDim.x)
            out[k / {columns} * {strides[0]} + k % {columns} * {strides[1]}] = {type}(0.0f);
        __syncthreads();
    }}
    {0}(&slots[3], (void*)slots[0], (void*)slots[1], &slots[4], out);"""
# Treadle's own factorisation leaves NaN where a pivot is not positive.
_CHOLESKY_CALL = """\
    int* const failed = (int*)slots[1];
    if (threadIdx.x == 0) *failed = 0;  // The library may write it only on failure.
    __syncthreads();
    {0}((void*)slots[0], failed);
    __syncthreads();
    if (threadIdx.x == 0)
        for (int k = *failed - 1; k >= 0 && k < {rows}; ++k)
            (({type}*)slots[0])[k * ({strides[0]} + {strides[1]})] = wp::reinterpret<float>(0x7fc00000u);"""
_SOLVE_CALL = "    {0}((void*)slots[0], (void*)slots[1]);"


def is_handed_over(callee: Function, options: Mapping[str, Any], arch: int) -> bool:
    """Whether calls must not be inlined, so that `call_mathdx` finds them."""
    width = options["block_dim"]
    fits = width % _WARP == 0 and options.get("block_shape", (width,))[0] == width and options["mode"] != "debug"
    is_wanted = fits and isinstance(callee, Routine) and options.get(_SWITCHES.get(callee.name, ""))
    is_wanted = is_wanted and not _suits_tensor_cores(callee, width, arch)
    return bool(is_wanted and _describe(callee, width) and mathdx.is_installed())


def _suits_tensor_cores(routine: Any, width: int, arch: int) -> bool:
    """Treadle's own code then keeps the sums in registers, where the library takes them through shared memory."""
    if routine.name != "tile_matmul" or routine.tiles[2].dtype == "float64":
        return False
    (a, b, out), loop = routine.tiles, next(node for node in routine.body.walk() if node.op == "parallel")
    types = scalar_type(a.dtype), scalar_type(b.dtype)
    return choose_instruction((*out.shape, a.shape[1]), types, loop.attr.product, width, arch) is not None


def call_mathdx(function: Function, width: int) -> tuple[Function, tuple[DeviceFunction, ...]]:
    """Also gives the device functions that are now called."""
    if not any(node.op == "call" and isinstance(node.attr, Routine) for node in function.body.walk()):
        return function, ()
    replacer = _Replacer(function, width)
    return replacer.run(), tuple(replacer.used)


def _arrangement(tile: TileLayout) -> tuple[int, int] | None:
    """With the leading dimension. None for strides that BLAS cannot describe."""
    for arrangement, inner in ((_ROW_MAJOR, 1), (_COLUMN_MAJOR, 0)):
        leading = tile.strides[1 - inner] if tile.shape[1 - inner] > 1 else tile.shape[inner]
        if (tile.strides[inner] == 1 or tile.shape[inner] == 1) and leading >= tile.shape[inner]:
            return arrangement, leading
    return None


def _describe(routine: Any, width: int) -> DeviceFunction | None:
    tiles, found = routine.tiles, [layout for layout in map(_arrangement, routine.tiles) if layout]
    if len(found) < len(tiles) or any(tile.dtype not in _PRECISIONS for tile in tiles):
        return None
    arrangements, leading = zip(*found, strict=True)
    precisions = tuple(_PRECISIONS[tile.dtype] for tile in tiles)
    operators = {"arrangement": arrangements, "leading_dimension": leading, "block_dim": (width, 1, 1)}
    if routine.name == "tile_matmul":
        operators |= {"function": (_PRODUCT,), "size": (*tiles[2].shape, tiles[0].shape[1]), "precision": precisions}
        operators["static_block_dim"] = (1,)
        return DeviceFunction("cublasdx", tuple(operators.items()))
    operators |= {"size": tiles[-1].shape, "precision": precisions[:1]}
    operators["fill_mode"] = (_UPPER if routine.name == "upper_solve" else _LOWER,)
    if routine.name == "tile_cholesky":
        operators["function"] = (_CHOLESKY,)
    else:
        operators |= {"function": (_TRIANGULAR_SOLVE,), "side": (_LEFT,), "diag": (_NON_UNIT,)}
    return DeviceFunction("cusolverdx", tuple(operators.items()))


def _caller(routine: Routine, function: DeviceFunction) -> Native:
    call, count = {"tile_matmul": (_PRODUCT_CALL, 5), "tile_cholesky": (_CHOLESKY_CALL, 2)}.get(
        routine.name, (_SOLVE_CALL, 2)
    )
    symbol, result = function.symbol, routine.tiles[-1]
    rows, columns = result.shape
    lines = [
        f'extern "C" __device__ void {symbol}({", ".join(["void*"] * count)});',
        f"TREADLE_SNIPPET void call_{symbol}(unsigned long long* slots) {{",
        call.format(symbol, type=f"wp::{result.dtype}", rows=rows, columns=columns, strides=result.strides),
        "}",
    ]
    return Native(f"call_{symbol}", "\n".join(lines))


class _Replacer(Rewriter):
    def __init__(self, function: Function, width: int) -> None:
        super().__init__(function)
        self.width = width
        self.used: dict[DeviceFunction, None] = {}

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node.op != "call" or not isinstance(node.attr, Routine):
            return super().rewrite(node, args)
        b, function = self.b, _describe(node.attr, self.width)
        assert function is not None
        self.used[function] = None
        if node.attr.name == "tile_cholesky":
            args = [*args, *b.append("shared", (), (args[0].type,), I32.size)]
        # One run for each lane, so that the whole block makes the call together.
        return b.parallel(
            [b.const(I32, self.width)], lambda _: b.append("native", args, (), _caller(node.attr, function))
        )
