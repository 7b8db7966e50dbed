site_name: hopcompat
use_directory_urls: false  # so that site/ opens from the disk
theme: readthedocs

nav:
  - index.md
  - tutorial.md
  - Guides:
      - roll.md
      - operators.md
      - compile.md
      - training.md
      - debugging.md
      - export.md
      - sizes.md
      - layers.md
      - transforms.md
      - devices.md
      - distributed.md
      - migrating.md
      - examples.md
  - Reference:
      - api.md
      - bodies.md
      - limits.md
      - support.md
      - performance.md
      - architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
