name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: buildpack-deps:bookworm
      # Tests make namespaces, change user and boot systemd. Their processes need an init.
      options: --privileged --init --shm-size=8g
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-go@v5
        with:
          go-version: "1.26"
          cache: false
      - uses: actions/setup-node@v4
        with:
          node-version: "20"
      - uses: dtolnay/rust-toolchain@1.95.0
        with:
          components: clippy, rustfmt
      - run: apt-get update && apt-get install --yes --no-install-recommends default-jdk-headless maven
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run

  dist:
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container: buildpack-deps:bookworm
    steps:
      - uses: actions/checkout@v4
      - run: ./dev dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: build/dist/
          if-no-files-found: error

  release:
    needs: [test, dist]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --generate-notes
          gh release upload --clobber "$GITHUB_REF_NAME" ./*
