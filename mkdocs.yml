site_name: dcgemm
site_dir: build/site
theme: readthedocs
exclude_docs: "*.py"

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Guides:
      - files.md
      - views.md
      - algebra.md
      - hermitian.md
      - transpose.md
      - sparse.md
      - series.md
      - jobs.md
      - reliability.md
      - verification.md
      - planning.md
      - clusters.md
      - gpu.md
      - monitoring.md
  - Workflows:
      - workflows/README.md
      - telescope.md
      - workflows/correlate.md
      - workflows/beamform.md
      - workflows/image.md
      - workflows/coils.md
  - Reference:
      - reference.md
      - api.md
      - accuracy.md
      - limits.md
      - formats.md
      - performance.md
      - design.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            heading_level: 3
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
