"""The public names of this package, besides its built-ins."""

from treadle.library.tiles.annotations import tile as tile
from treadle.library.tiles.annotations import tile_stack as tile_stack
