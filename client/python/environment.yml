# Python, with what the package's tests, examples and linters need. Its grpcio and protobuf are
# the oldest that the package supports; the install tests run on the newest.
name: gemmd-python
channels:
  - conda-forge
dependencies:
  - python=3.12
  - numpy=2.5
  - ml_dtypes=0.5
  - scipy=1.18
  - grpcio=1.78
  - grpcio-tools=1.78
  - protobuf=6.33
  - tqdm=4.70
  - pytorch-cpu=2.10
  - nomkl
  - transformers=5.17
  - dask-core=2026.8
  - distributed=2026.8
  - hatchling=1.32
  - pytest=9.1
  - ruff=0.16
  - mypy=1.20
  - types-protobuf
  - types-tqdm
  - pip
  - pip:
      - types-grpcio==1.82.1.20260724
