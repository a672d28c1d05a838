name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup default 1.95
      - uses: Swatinem/rust-cache@v2
        with: {shared-key: ci, cache-directories: ~/.cache/keyway}
      - run: .ci/run
