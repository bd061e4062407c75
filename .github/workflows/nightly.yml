# Every architecture by every runtime, both ARM targets through cross, every JDK on x86_64
# and on real arm64 hardware, both Dart SDKs, each PyPy, the peers, random programs and the
# fuzz targets. ci/nightly runs the same jobs locally.
name: Nightly
on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  suite:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      # ci/nightly lists the same.
      matrix:
        arch: [x86_64, aarch64, arm]
        runtime: [llvm, hotspot, dart, pypy]
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
      - run: ci/nightly suite ${{ matrix.arch }} ${{ matrix.runtime }}

  cross:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        arch: [aarch64, arm]
    env:
      # The images that users get; a failed pull must not fall back to a local one.
      FRAMECHECK_CROSS_IMAGE: upstream
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
      - run: ci/nightly cross ${{ matrix.arch }}

  jdks:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
      - run: ci/nightly jdks

  darts:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
      - run: ci/nightly darts

  pypys:
    runs-on: ubuntu-24.04
    # Ubuntu's own sources have no arm64 packages.
    container: rust:1-bookworm
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
      - run: ci/nightly pypys

  peers:
    runs-on: ubuntu-24.04
    # The expectations are of Debian 12's releases.
    container: rust:1-bookworm
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
      - run: ci/nightly peers

  random:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
      - run: ci/nightly random

  readers:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
      - run: ci/nightly readers
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: failing-inputs
          path: harness/fuzz/artifacts

  native-arm64:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
      - run: ci/nightly native
