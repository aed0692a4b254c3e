"""The names of this package that are public in `treadle` itself. `treadle/_exports.py` reads this file."""

from treadle.accel.bvh import Bvh as Bvh
from treadle.accel.hash_grid import HashGrid as HashGrid
from treadle.accel.mesh import Mesh as Mesh
from treadle.accel.tree import BvhConstructor as BvhConstructor
from treadle.accel.tree import is_cubql_available as is_cubql_available
from treadle.library.geometry.bvh import BvhQuery as BvhQuery
from treadle.library.geometry.hash_grid import HashGridQuery as HashGridQuery
from treadle.library.geometry.mesh import MeshQuery as MeshQuery
from treadle.library.geometry.mesh import MeshQuery as MeshQueryAABB  # noqa: F401
from treadle.library.geometry.mesh_points import MeshQueryPoint as MeshQueryPoint
from treadle.library.geometry.mesh_rays import MeshQueryRay as MeshQueryRay
from treadle.library.geometry.tiled import BvhQueryTiled as BvhQueryTiled
from treadle.library.geometry.tiled import BvhQueryTiled as MeshQueryAABBTiled  # noqa: F401
