site_name: flagprompt
use_directory_urls: false
theme: readthedocs
nav:
  - index.md
  - Getting started:
      - own-data.md
      - walkthrough.md
  - Using a run:
      - explain.md
      - sharing.md
      - serving.md
      - export.md
  - Guides:
      - auto.md
      - tasks.md
      - scoring.md
      - methods.md
      - pet.md
      - training.md
      - large-models.md
      - distributed.md
      - experiments.md
  - Look-up:
      - files.md
      - output.md
      - reference.md
      - performance.md
      - limits.md
  - Development:
      - architecture.md
validation:
  nav:
    omitted_files: warn
  links:
    not_found: ignore  # the pages link to files outside docs/, and tests/test_docs.py checks every link
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            heading_level: 3
            inherited_members: true
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
