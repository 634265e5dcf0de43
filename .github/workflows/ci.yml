name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        versions: ${{ fromJSON(github.event_name == 'schedule' && '["newest", "oldest"]' || '["declared"]') }}
    container:
      image: python:3.11-bookworm
      options: --privileged --shm-size=1g  # for the network namespaces
    steps:
      - uses: actions/checkout@v4
      - name: Take the newest Lightning, whatever pyproject.toml allows. torch is always the newest.
        if: matrix.versions == 'newest'
        run: sed -i -E 's/"lightning(>=[^,]+),<[^"]+"/"lightning\1"/' pyproject.toml
      - name: Take the oldest of each dependency that pyproject.toml allows.
        if: matrix.versions == 'oldest'
        run: |
          sed -i -E '/^dependencies/,/^]/ s/>=([0-9.]+)[^"]*"/==\1.*"/' pyproject.toml
          sed -i 's/"datasets",/& "pyarrow<22",/' pyproject.toml  # the newest does not load beside NumPy 1.26
      - uses: mamba-org/setup-micromamba@v2  # for the S3 server
      - run: .ci/run
