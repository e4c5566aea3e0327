# `make docs` builds the site. Paths in nav start at the repository: see docs/plugins/repository.py.
site_name: jax_ops
site_dir: build/site
strict: true
use_directory_urls: false  # So that the pages also open without a server.
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, jax_ops]
hooks: [docs/plugins/repository.py]

nav:
  - Home: README.md
  - Set up:
      - docs/install.md
      - notebooks/tour.ipynb
      - docs/troubleshooting.md
  - Speed up a model:
      - docs/accelerate.md
  - Call an op:
      - docs/conventions.md
      - docs/losses.md
      - docs/conv.md
      - docs/norms.md
      - docs/activations.md
      - docs/pooling.md
      - docs/resize.md
      - docs/causal_conv.md
      - docs/patches.md
      - docs/roi.md
      - docs/boxes.md
      - docs/hinge.md
      - docs/scaling.md
      - docs/optax.md
      - docs/porting.md
  - Write an op:
      - docs/extend.md
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/development.md
  - Look up:
      - docs/reference.md
      - docs/benchmarks.md
      - benchmarks/results/h100.md
      - benchmarks/results/h100-models.md
      - CHANGELOG.md

# Reached by links alone.
not_in_nav: |
  /LICENSE
  /benchmarks/
  /docs/plugins/
  /examples/
  /ffi/
  /jax_ops/
  /notebooks/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/plugins/runtime.py]
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            docstring_section_style: list
            heading_level: 3
            line_length: 88
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
