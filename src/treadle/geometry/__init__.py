"""`wp.geometry`: surfaces of fields and of motions, bounding boxes, intersection tests and triangulations."""

from treadle.geometry._adjacency import find_triangle_neighbor_edge_index, tri_tri_adjacency
from treadle.geometry._box_intersections import intersect_aabb_aabb, intersect_seg_aabb, intersect_tri_aabb
from treadle.geometry._delaunay import delaunay_edge_flip
from treadle.geometry._iso_surface import IsoSurfaceBase
from treadle.geometry._marching_cubes import IsoSurfaceMarchingCubes
from treadle.geometry._octree import lipschitz_octree
from treadle.geometry._orientations import super_fibonacci
from treadle.geometry._oriented_boxes import OBBMeasureType, oriented_bounding_box, oriented_bounding_boxes
from treadle.geometry._sparse_cubes import sparse_marching_cubes, sparse_marching_cubes_from_cells
from treadle.geometry._surface_nets import IsoSurfaceNets
from treadle.geometry._swept_volumes import (
    SweptVolumeSignMode,
    swept_volume_bounds,
    swept_volume_field,
    swept_volume_mesh,
    swept_volume_sdf,
)
from treadle.geometry._triangle_intersections import intersect_seg_tri, intersect_tri_tri, intersect_tri_tri_self

__all__ = [
    "IsoSurfaceBase",
    "IsoSurfaceMarchingCubes",
    "IsoSurfaceNets",
    "OBBMeasureType",
    "SweptVolumeSignMode",
    "delaunay_edge_flip",
    "find_triangle_neighbor_edge_index",
    "intersect_aabb_aabb",
    "intersect_seg_aabb",
    "intersect_seg_tri",
    "intersect_tri_aabb",
    "intersect_tri_tri",
    "intersect_tri_tri_self",
    "lipschitz_octree",
    "oriented_bounding_box",
    "oriented_bounding_boxes",
    "sparse_marching_cubes",
    "sparse_marching_cubes_from_cells",
    "super_fibonacci",
    "swept_volume_bounds",
    "swept_volume_field",
    "swept_volume_mesh",
    "swept_volume_sdf",
    "tri_tri_adjacency",
]
