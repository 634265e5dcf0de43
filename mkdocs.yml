site_name: lightning_dopt
strict: true
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/reference/signatures.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Tutorials:
      - tutorials/laptop.md
      - tutorials/two-sites.md
  - Guides:
      - workers-and-data.md
      - comparing.md
      - vectorize.md
      - callbacks.md
      - compression.md
      - checkpoints.md
      - clusters.md
      - sites.md
      - sharding.md
      - gpus.md
      - examples.md
      - compatibility.md
      - new-algorithm.md
      - tools.md
  - Algorithms:
      - algorithms/allreduce.md
      - algorithms/gossip.md
      - algorithms/choco.md
      - algorithms/skewed-gossip.md
      - algorithms/push-sum.md
      - algorithms/local-sgd.md
      - algorithms/sparse-loco.md
      - algorithms/elastic.md
      - algorithms/parle.md
      - algorithms/fedavg.md
      - algorithms/fedbuff.md
      - algorithms/scaffold.md
      - algorithms/robust.md
      - algorithms/private.md
      - algorithms/random-search.md
      - algorithms/gem.md
      - algorithms/replay.md
  - Reference:
      - reference/strategies.md
      - reference/callbacks.md
      - reference/parts.md
      - reference/tools.md
  - Background:
      - benchmarks.md
      - accuracy.md
      - architecture.md
      - papers.md
