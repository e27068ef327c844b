# The manual as a site: `uv run --group docs mkdocs serve`, or `mkdocs build` for the folder site/.
site_name: crosstie
strict: true
use_directory_urls: false
hooks: [docs/site_hooks.py]
watch: [README.md, CONTRIBUTING.md]

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 3
extra_css: [docs/site.css]

validation:
  unrecognized_links: warn
  anchors: warn
not_in_nav: /examples/*/README.md

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: null
            extensions: [docs/site_hooks.py]
            show_source: false
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_signature_annotations: true
            separate_signature: true
            filters: ["!^_"]

nav:
  - Start: README.md
  - Overview: docs/README.md
  - Running models:
      - docs/commands.md
      - docs/models.md
      - docs/onnx.md
      - docs/pytorch.md
      - docs/generation.md
      - docs/server.md
  - Array programs:
      - docs/arrays.md
      - docs/compiling.md
      - docs/splitting.md
  - Backend authors:
      - docs/writing-a-backend.md
      - docs/generator.md
      - docs/contract.md
  - Certifying a device:
      - docs/backends.md
      - docs/conformance.md
      - docs/matrix.md
  - To look up:
      - docs/environment.md
      - examples/README.md
  - API reference: []
  - The project:
      - docs/architecture.md
      - docs/suite.md
      - docs/performance.md
      - CONTRIBUTING.md
