"""The tape's public names. `treadle/_exports.py` reads this file."""

from treadle.runtime.tape.recording import Tape as Tape
