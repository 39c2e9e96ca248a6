# Builds and checks a release. Publishing is the owner's step: see docs/contributing.md.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash # with pipefail

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq libopenblas0-pthread
      - run: make release ARGS="--tag $GITHUB_REF_NAME --repository $GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist

  homebrew:
    needs: build
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: dist
      - name: Put the formula in a tap, with the archive that is not published yet
        run: |
          brew update --quiet
          brew tap-new --no-git local/check
          archive=$(echo "$PWD"/qmlxd-*.tar.gz)
          sed "s|^  url .*|  url \"file://$archive\"|" qmlxd.rb > "$(brew --repository local/check)/Formula/qmlxd.rb"
      # The runner's own Python may stand in the way of Homebrew's links.
      - run: brew install --overwrite python@3.15
      - run: brew install local/check/qmlxd
      - run: brew test --verbose local/check/qmlxd
