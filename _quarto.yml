project:
  type: website
  output-dir: _docs
  pre-render: [scripts/render_pages.py, scripts/sidebar.py]
  resources: [fonts]
  render:
    - docs/index.ipynb # first, which makes it the home page
    - docs/**/*.ipynb

metadata-files: [docs/_sidebar.yml]

execute:
  enabled: false # the pre-render step has run every notebook

website:
  title: structops
  search: true
  page-navigation: true
  sidebar:
    style: docked
    collapse-level: 1

format:
  html:
    toc: true
    html-math-method: mathml # so that the site loads nothing remote
    tbl-colwidths: false
    css: site.css
    grid:
      body-width: 900px
