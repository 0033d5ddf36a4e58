project:
  type: website
  output-dir: _docs
  pre-render: scripts/render_pages.py
  resources: [fonts]
  render:
    - docs/index.ipynb # first, which makes it the home page
    - docs/**/*.ipynb

execute:
  enabled: false # the pre-render step has run every notebook

website:
  title: structops
  search: true
  page-navigation: true
  sidebar:
    style: docked
    collapse-level: 1
    contents:
      - docs/index.ipynb
      - docs/start.ipynb
      - docs/migrating.ipynb
      - section: Butterflies
        contents: docs/butterfly/*.ipynb
      - section: Learned activations
        contents: docs/piecewise/*.ipynb
      - section: Eigenvectors and matrix functions
        contents: docs/spectral/*.ipynb
      - section: Interpolation
        contents: docs/interpolation/*.ipynb
      - section: Gaussian processes
        contents: docs/gp/*.ipynb
      - section: Batched affine maps
        contents: docs/affine/*.ipynb
      - section: Recurrent layers
        contents: docs/recurrent/*.ipynb
      - section: Pretrained models
        contents: docs/models/*.ipynb
      - section: Guides
        contents:
          - auto: docs/guides/*.ipynb
          - docs/exporting.ipynb
          - docs/distributed.ipynb
          - docs/gpus.ipynb
      - docs/api.ipynb
      - docs/support.ipynb
      - docs/benchmarks.ipynb
      - docs/building.ipynb
      - section: Runtime
        contents: docs/internals/*.ipynb

format:
  html:
    toc: true
    html-math-method: mathml # so that the site loads nothing remote
    tbl-colwidths: false
    css: site.css
    grid:
      body-width: 900px
