# FFCV without root: see docs/cluster.md. PyTorch, ucl-dist and FFCV itself then come from pip.
name: ucl-dist
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - cxx-compiler
  - pkg-config
  - libjpeg-turbo
  - libopencv=4
