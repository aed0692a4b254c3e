"""The steps of a search for threads that depend on each other, as C. c/witnesses.c does the search."""

from __future__ import annotations

from treadle._core.aot.c_text import Definitions
from treadle._core.ir import BOOL
from treadle._core.passes.analysis.dependences.witnesses import MOST_THREADS, Level, Step, Suspects

# Of each of `witnesses.OPERATIONS`, on int64. Unsigned arithmetic wraps.
OPERATIONS = {
    **{"add": "(uint64_t){0} + {1}", "sub": "(uint64_t){0} - {1}", "mul": "(uint64_t){0} * {1}"},
    **{"neg": "0 - (uint64_t){0}", "abs": "{0} < 0 ? 0 - (uint64_t){0} : (uint64_t){0}"},
    **{"div": "quotient({0}, {1})", "rem": "rest_of({0}, {1})"},
    "floordiv": "quotient({0}, {1}) - (rest_of({0}, {1}) && ({0} ^ {1}) < 0)",
    **{"min": "least({0}, {1})", "max": "~least(~{0}, ~{1})", "select": "{0} ? {1} : {2}", "cast": "{0}"},
    **{"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}"},
    **{"shl": "(uint64_t){0} << ({1} & 63)", "shr": "{0} >> ({1} & 63)"},
    **{"eq": "!({0} ^ {1})", "ne": "{0} != {1}", "lt": "{0} < {1}", "le": "{0} <= {1}"},
}
_FAR_APART = 1 << 48  # in bytes


def witnesses(definitions: Definitions, suspects: Suspects) -> str:
    """The name of their `Witnesses`."""
    definitions.macros["MOST_SAMPLED"] = MOST_THREADS
    definitions.include("witnesses.c")
    steps, name = suspects.steps, definitions.new_name("evaluate")
    shared, own = (
        [f"{_assignment(k, x)};" for k, x in enumerate(steps) if (x.level == Level.THREAD) == y] for y in (False, True)
    )
    lines = [
        "(void)launch, (void)width;",
        "if (!probe) {",
        *(f"    {line}" for line in [*shared, "return;"]),
        "}",
        *own,
    ]
    signature = f"static void {name}(int64_t* steps, const Launch* launch, const Probe* probe, int64_t width)"
    definitions.texts.append("\n".join([f"{signature} {{", *(f"    {line}" for line in lines), "}"]))
    layout = [k for k, step in enumerate(steps) if step.op == "argument" and step.level == Level.LAYOUT]
    given = [*suspects.placing, *suspects.guarding]
    used = (k for step in steps if step.level == Level.THREAD for k in step.args if steps[k].level != Level.THREAD)
    reaches = [
        (
            x.start,
            x.runs,
            len(x.axes),
            x.size,
            tuple((*axis, steps[axis[0]].is_known and steps[axis[1]].is_known) for axis in x.axes),
        )
        for x in suspects.reaches
    ]
    pairs = [(one, other, sum(1 << axis for axis in axes)) for one, other, axes, _ in suspects.pairs]
    record = (
        *(name, len(steps), len(reaches), any(step.op == "trip" for step in steps)),
        definitions.table("int", [*layout, *given, -1]),
        definitions.table("int", [*dict.fromkeys([*given, *used]), -1]),
        definitions.table("Reach", reaches),
        definitions.table("Pair", [*pairs, (-1, 0, 0)]),
        definitions.variable("uint64_t", "REMEMBERED_SEARCHES"),
    )
    return definitions.table("Witnesses", [record])


def _assignment(number: int, step: Step) -> str:
    op, attr, operands = step.op, step.attr, [f"steps[{arg}]" for arg in step.args]
    if op == "argument":
        type = "uint8_t" if attr[1] is BOOL else f"{attr[1].name}_t"
        return (
            f"{{ {type} given; memcpy(&given, launch->arguments + {attr[0]}, sizeof given); steps[{number}] = given; }}"
        )
    if op in OPERATIONS:
        value = OPERATIONS[op].format(*operands)
        value = value if not step.is_known else f"({value}) & 1" if attr is BOOL else f"({attr.name}_t)({value})"
    elif op == "hash":
        value = f"mix({attr + 1}, 0)"
        for operand in operands:
            value = f"mix({value}, {operand})"
    elif op == "trip":
        value = f"trip_of(probe->trips[{attr % 2}], {operands[0] if operands else 2})"
    elif op in ("constant", "base"):
        value = f"{(attr if op == 'constant' else (attr + 1) * _FAR_APART) % 2**64}ull"
    else:
        places = {"tid": f"probe->index[{attr}]", "launch_dim": f"launch->extents[{attr}]"}
        value = (places | {"block": "probe->number / width", "lane": "probe->number % width"})[op]
    return f"steps[{number}] = (int64_t)({value})"
