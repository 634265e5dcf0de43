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
    timeout-minutes: 60
    container:
      image: python:3.11-bookworm
      options: --privileged --shm-size=1g  # for the network namespaces
    steps:
      - uses: actions/checkout@v4
      - name: Take the newest Lightning, whatever pyproject.toml allows. torch is always the newest.
        if: github.event_name == 'schedule'
        run: sed -i -E 's/"lightning(>=[^,]+),<[^"]+"/"lightning\1"/' pyproject.toml
      - uses: mamba-org/setup-micromamba@v2  # for the S3 server
      - run: .ci/run
