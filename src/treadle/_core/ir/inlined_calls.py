"""Marks on the nodes that came from a call, so that it can be made a call again after the passes.

Reverse mode and the passes over blocks have to see a whole kernel, so they inline even a function with `inline=False`.
The marks are part of a node's location, which every pass hands on to the nodes that it derives from it. They say
nothing about what the code computes, and a pass that loses one only leaves more inlined.
"""

from treadle._core.ir.nodes import Location


class InlinedCall:
    """One call site. It is equal only to itself."""

    def __init__(self, name: str, inline: bool | None, has_tiles: bool, location: Location | None) -> None:
        self.name = name  # for the function that is made of it
        self.inline = inline  # as it was declared: False, or None to leave the choice to the back end
        self.has_tiles = has_tiles  # of its own or among its arguments, or its lanes cooperate in another way
        self.location = location


Calls = tuple[InlinedCall, ...]


class _Marked(Location):
    calls: Calls


def marked(location: Location | None, calls: Calls) -> Location | None:
    """The same line, with these marks in place of any that it has."""
    if location is None or calls == calls_of(location):
        return location
    if not calls:
        return Location(*location)
    location = _Marked(*location)
    location.calls = calls
    return location


def calls_of(location: Location | None) -> Calls:
    """Those that were inlined to bring the line here, outermost first."""
    return location.calls if type(location) is _Marked else ()


def required_calls(location: Location | None) -> Calls:
    """Those of them that must be made calls again."""
    return tuple(call for call in calls_of(location) if call.inline is False)
