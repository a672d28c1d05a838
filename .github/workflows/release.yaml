name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag, the crate and the chart have one version
        run: |
          grep -x "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
          grep -x "appVersion: ${GITHUB_REF_NAME#v}" helm/keyway/Chart.yaml
      - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup default 1.95
      - uses: Swatinem/rust-cache@v2
        with: {shared-key: ci, cache-directories: ~/.cache/keyway}
      - run: .ci/run

  # The Linux binary is the image's, so it runs wherever glibc is at least Debian 12's.
  # What is released is built from nothing. A tag's run could not read another tag's cache anyway.
  linux:
    needs: test
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, arch: x86_64}
          - {runner: ubuntu-24.04-arm, arch: aarch64}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - run: |
          mkdir dist
          docker build -t "keyway:$ARCH" .
          docker save "keyway:$ARCH" | gzip >"dist/keyway-image-$ARCH.tar.gz"
          docker cp "$(docker create "keyway:$ARCH"):/usr/local/bin/keyway" keyway
          tar -czf "dist/keyway-linux-$ARCH.tar.gz" LICENSE keyway
          ./keyway schema >dist/keyway.schema.json
      - uses: actions/upload-artifact@v4
        with: {name: "linux-${{ matrix.arch }}", path: dist}

  macos:
    needs: test
    runs-on: macos-14
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: |
          rustup toolchain install 1.95 && rustup default 1.95
          cargo build --locked --release --features vendored-openssl
          mkdir dist
          tar -czf dist/keyway-macos-aarch64.tar.gz LICENSE -C target/release keyway
      - uses: actions/upload-artifact@v4
        with: {name: macos, path: dist}

  publish:
    needs: [linux, macos]
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      # Set the repository's variable IMAGE to a name such as REGISTRY/OWNER/keyway. Without it, the release has the
      # image only as an archive. The login is the workflow's own unless the two secrets give another.
      - name: Push the image, and point the chart at it
        if: vars.IMAGE != ''
        env:
          IMAGE: ${{ vars.IMAGE }}
          REGISTRY_USER: ${{ secrets.REGISTRY_USER || github.actor }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          tag="$IMAGE:${GITHUB_REF_NAME#v}"
          docker login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          for arch in x86_64 aarch64; do
            docker load --input "dist/keyway-image-$arch.tar.gz"
            docker tag "keyway:$arch" "$tag-$arch"
            docker push "$tag-$arch"
          done
          docker buildx imagetools create --tag "$tag" "$tag-x86_64" "$tag-aarch64"
          sed -i "s|^  repository: keyway$|  repository: $IMAGE|" helm/keyway/values.yaml
      - name: Publish the archives and the chart
        run: |
          helm package helm/keyway --version "${GITHUB_REF_NAME#v}" --destination dist
          cp openapi/* dist
          (cd dist && sha256sum -- * >../SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" dist/* SHA256SUMS --generate-notes
