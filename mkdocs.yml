site_name: Treadle
site_description: Python kernels, compiled to vectorised CPU code and to CUDA
theme:
  name: readthedocs
  navigation_depth: 2
hooks:
  - tools/reference.py
plugins:
  - search:
      separator: '[\s\-,:;()\[\]=]+'  # So that a signature is found by its name. No dot: queries are not split there.
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [tools/reference.py:PublicNames]
            docstring_style: null
            filters: ["!^_"]
            line_length: 90
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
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
  - platforms.md
  - Tutorial:
      - tutorial/first-kernel.md
      - tutorial/particles.md
      - tutorial/fitting.md
      - tutorial/tiles.md
      - tutorial/speed.md
  - gallery.md
  - For users of Warp:
      - from-warp.md
      - warp-compatibility.md
  - Kernels:
      - language.md
      - arrays.md
      - math.md
      - tiles.md
      - geometry.md
      - textures.md
      - volumes.md
      - gradients.md
      - forward-mode.md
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
      - reference/index.md
      - builtins.md
      - settings.md
      # tools/reference.py makes these.
      - reference/kernels.md
      - reference/arrays.md
      - reference/values.md
      - reference/gradients.md
      - reference/spatial.md
      - reference/devices.md
      - reference/cuda.md
      - reference/interop.md
      - reference/tools.md
      - reference/autograd.md
      - reference/fem.linalg.md
      - reference/geometry.md
      - reference/optim.md
      - reference/optim.linear.md
      - reference/render.md
      - reference/sparse.md
      - reference/types.md
      - reference/utils.md
      - reference/names.md
  - The compiler:
      - architecture.md
      - internals/cpu.md
      - internals/cuda.md
      - internals/derivatives.md
      - internals/builds.md
      - internals/features.md
