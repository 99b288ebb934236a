site_name: hvd_sparse
site_dir: build/site
theme: readthedocs
strict: true
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - Home: index.md
  - Guides:
      - guides/ddp.md
      - guides/horovod.md
      - guides/frameworks.md
      - guides/fsdp2.md
      - guides/sites.md
      - guides/slurm.md
      - guides/failures.md
      - guides/slow.md
  - Reference:
      - reference/api.md
      - reference/methods.md
      - reference/loops.md
      - reference/commands.md
      - reference/errors.md
      - reference/security.md
  - How it works:
      - internals/algorithm.md
      - internals/architecture.md
      - internals/formats.md
      - internals/benchmarks.md
      - gpu.md
