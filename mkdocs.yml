site_name: hpcdl
site_dir: build/site
strict: true
theme:
  name: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - Guides:
      - data.md
      - targets.md
      - recipes.md
      - models.md
      - pytorch.md
      - pytorch-models.md
      - training.md
      - checks.md
      - gpus.md
      - cluster.md
      - exchanges.md
      - studies.md
      - sweeps.md
      - export.md
      - python.md
  - Reference:
      - commands.md
      - config.md
      - formats.md
      - glossary.md
  - Background:
      - architecture.md
      - benchmarks.md
      - scaling.md
      - development.md
