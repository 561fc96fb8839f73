site_name: rankone
site_description: Normalized optimizers for PyTorch and libtorch
site_dir: build/site
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Start:
      - Overview: index.md
      - quickstart.md
      - install.md
  - Guides:
      - migration.md
      - matrix-rate.md
      - integrations.md
      - fine-tuning.md
      - groups.md
      - checkpoints.md
      - monitor.md
      - distributed.md
      - tasks.md
      - cpp.md
      - potentials.md
  - Ideas:
      - theory.md
      - algorithms.md
      - routing.md
  - Reference:
      - api.md
      - recipes.md
      - check.md
      - CHANGELOG.md
  - Measurements:
      - results.md
      - performance.md
      - cuda.md
      - census.md
  - Development:
      - architecture.md
      - CONTRIBUTING.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The site loads nothing from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [theme/extra.css]

hooks: [docs/theme/top_pages.py, docs/theme/equations.py]

markdown_extensions:
  - tables
  - toc: { permalink: true }
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search:
      separator: '[\s\-.,:()\[\]"`=/]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            extensions: [dataclasses, docs/theme/live_docstrings.py]
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            overloads_only: false
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
