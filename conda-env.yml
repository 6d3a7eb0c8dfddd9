# Spot comes from conda-forge: the PyPI package of that name is unrelated.
name: jaxfd
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - spot>=2.15
  - graphviz
  - pip
  - pip:
      - --editable .[dev]
