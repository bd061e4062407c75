# Gives a GitHub runner what ci/setup takes for granted, and keeps what ci/setup builds.
name: Prepare
description: Rust with the ARM targets, micromamba and the tool cache
runs:
  using: composite
  steps:
    # With the targets installed, ci/setup has no std to compile.
    - id: rust
      shell: bash
      run: |
        rustup target add aarch64-unknown-linux-gnu armv7-unknown-linux-gnueabihf
        echo "version=$(rustc -V | cut -d' ' -f2)" >>"$GITHUB_OUTPUT"
    # ci/setup gets actionlint from conda-forge.
    - uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
    - uses: actions/cache@v4
      with:
        path: ~/.cache/framecheck
        key: tools-${{ runner.arch }}-${{ github.job }}-${{ steps.rust.outputs.version }}-${{ hashFiles('ci/setup') }}
