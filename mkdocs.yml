site_name: eegdrive-bids
theme:
  name: material
  font: false
  features: [content.code.copy]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
markdown_extensions:
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
nav:
  - index.md
  - convert.md
  - formats.md
  - datasets.md
  - load.md
  - quality.md
  - benchmark.md
  - leaderboard.md
  - report.md
  - analysis.md
  - models.md
  - transformer.md
  - method.md
  - scores.md
  - speed.md
  - Commands: commands.md
  - reference.md
  - contributing.md
