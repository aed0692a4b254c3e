site_name: Treadle
site_description: Python kernels, compiled to vectorised CPU code and to CUDA
theme:
  name: readthedocs
markdown_extensions:
  - toc:
      permalink: true
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - index.md
  - getting-started.md
  - Kernels:
      - language.md
      - arrays.md
      - math.md
      - tiles.md
      - geometry.md
      - textures.md
      - volumes.md
      - gradients.md
      - snippets.md
  - Programs:
      - utilities.md
      - sparse.md
      - linear-solvers.md
      - surfaces.md
      - usd.md
      - interop.md
      - cuda.md
      - launch-config.md
      - export.md
      - performance.md
      - debugging.md
  - Reference:
      - builtins.md
      - settings.md
      - warp-compatibility.md
      - architecture.md
