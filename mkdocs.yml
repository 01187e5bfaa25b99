site_name: lightning_rl
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
watch: [README.md, CHANGELOG.md, lightning_rl]

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [style.css]

nav:
  - Home: index.md
  - Manual:
      - quickstart.md
      - envs.md
      - algorithms.md
      - when-it-does-not-learn.md
      - many-agents.md
      - offline.md
      - logs.md
      - federated.md
      - scaling-and-resuming.md
      - command-line.md
      - deploying.md
      - extending.md
      - coming-from.md
      - results.md
      - offline-results.md
      - architecture.md
  - Reference:
      - reference/algorithms.md
      - reference/data.md
      - reference/networks.md
      - reference/functions.md
      - reference/envs.md
  - changelog.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            members: false
            merge_init_into_class: true
            show_root_full_path: false
            show_root_heading: true
            show_signature: true
            separate_signature: true
            show_source: false
