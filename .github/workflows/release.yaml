name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: write
jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup default 1.95
      - run: .ci/run
      - name: Build the binary, the image and the chart
        run: |
          cargo build --locked --release
          mkdir dist
          tar -czf dist/keyway-linux-x86_64.tar.gz LICENSE -C target/release keyway
          docker build -t "keyway:${GITHUB_REF_NAME#v}" .
          docker save "keyway:${GITHUB_REF_NAME#v}" | gzip >dist/keyway-image.tar.gz
          helm package helm/keyway --destination dist
          target/release/keyway schema >dist/keyway.schema.json
      - run: gh release create "$GITHUB_REF_NAME" dist/* openapi/* --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
