name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    # The tests take Perfetto from Debian, and need root for ftrace and for namespaces.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install Python and Rust's linters
        run: |
          apt-get update
          apt-get install --yes python3-venv
          rustup component add clippy rustfmt
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
