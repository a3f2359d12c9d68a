site_name: gpsvar
theme:
  font: false
nav:
  - index.md
  - Analyse:
      - arms.md
      - doses.md
      - survival.md
      - periods.md
      - missing-outcomes.md
      - surveys.md
      - input.md
      - from-r.md
  - Write up:
      - tables.md
      - sensitivity.md
      - reporting.md
  - Defend:
      - methods.md
      - dose-methods.md
      - evidence.md
      - papers.md
  - Look up:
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
