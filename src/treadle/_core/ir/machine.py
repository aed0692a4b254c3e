"""What a back end's hardware is like, as far as that decides which IR the front end and the library should make.

Code asks for the trait that it cares about, never for the name of the back end. So a new back end is a new row here.
"""

from typing import NamedTuple


class Machine(NamedTuple):
    serial_blocks: bool  # One thread with vector registers runs a block, so a plain loop beats a parallel algorithm.
    vector_lanes: bool  # Neighbouring threads share their instructions, and a load is cheap only if they share that.
    ample_shared_memory: bool  # A spare copy of a tile costs only its time.
    host_memory: bool  # Its pointers are the host's.
    small_atomics: bool  # on integers of 8 and 16 bits
    clusters: bool  # of several blocks
    overlapping_launches: bool
    texture_units: bool
    wide_loads: bool  # A thread reads 16 bytes at once, where it can be shown that they are aligned.
    has_inliner: bool  # Its compiler decides for itself which functions to inline.


MACHINES = {
    "cpu": Machine(
        serial_blocks=True,
        vector_lanes=True,
        ample_shared_memory=True,
        host_memory=True,
        small_atomics=True,
        clusters=False,
        overlapping_launches=False,
        texture_units=False,
        wide_loads=False,
        has_inliner=False,
    ),
    "cuda": Machine(
        serial_blocks=False,
        vector_lanes=False,
        ample_shared_memory=False,
        host_memory=False,
        small_atomics=False,
        clusters=True,
        overlapping_launches=True,
        texture_units=True,
        wide_loads=True,
        has_inliner=True,
    ),
}
