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
      - pytorch.md
      - lightning.md
      - transformers.md
      - pytorch-models.md
      - data.md
      - targets.md
      - recipes.md
      - models.md
      - training.md
      - cluster.md
      - exchanges.md
      - studies.md
      - export.md
      - troubleshooting.md
  - Reference:
      - commands.md
      - config.md
      - python.md
      - environment.md
      - formats.md
      - glossary.md
  - Background:
      - architecture.md
      - benchmarks.md
      - development.md
