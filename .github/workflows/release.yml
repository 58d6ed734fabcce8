# Builds everything for x86-64 and arm64, each on a machine of its own kind, and publishes a tag's.
# The variable IMAGE names the image's repository. The secrets REGISTRY_USER and REGISTRY_PASSWORD open it.
name: release
on:
  push: {tags: ["v*"]}
  workflow_dispatch:
permissions: {contents: read}
env:
  IMAGE: ${{ vars.IMAGE }}

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: cargo install --locked cargo-deny@0.19.0 && cargo deny --locked check
      # This is what runs the FFI where `char` is unsigned.
      - run: cargo test --locked
      # buildah needs user namespaces, which this Ubuntu withholds.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: packaging/build binary rpm deb image
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.runner }}", path: dist}

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions: {contents: write}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - run: packaging/build chart
      - name: Push one image for both architectures
        if: vars.IMAGE != ''
        env:
          LOGIN: ${{ secrets.REGISTRY_USER }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          buildah login --username "$LOGIN" --password-stdin "${IMAGE%%/*}" <<<"$PASSWORD"
          buildah manifest create both
          for archive in dist/*.oci.tar; do buildah manifest add both "oci-archive:$archive"; done
          buildah manifest push --all both "docker://$IMAGE:${GITHUB_REF_NAME#v}"
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          (cd dist && sha256sum gpuwarden* >SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --generate-notes dist/*
