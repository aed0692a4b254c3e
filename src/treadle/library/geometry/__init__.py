"""The built-ins that query hash grids, bounding volume hierarchies and meshes. `treadle.accel` builds those."""
