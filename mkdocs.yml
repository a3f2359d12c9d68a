site_name: gpsvar
theme: readthedocs
nav:
  - index.md
  - first-analyses.md
  - how-to.md
  - survival.md
  - air-pollution.md
  - matching.md
  - several-arms.md
  - missing-outcomes.md
  - imputation.md
  - surveys.md
  - sensitivity.md
  - input.md
  - from-r.md
  - Methods:
      - methods.md
      - outcome-model.md
      - gps-model.md
      - accuracy.md
      - trends-and-policies.md
  - Evidence:
      - effect-accuracy.md
      - survival-accuracy.md
      - validation.md
      - papers.md
      - speed.md
  - api.md
  - architecture.md
  - changelog.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            docstring_section_style: list
            inherited_members: true
            filters: ["!^_"]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
validation:
  omitted_files: warn
  anchors: warn
