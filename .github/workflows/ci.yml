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
    timeout-minutes: 60
    container:
      image: debian:12
      # The tests make network namespaces and use cross-memory attach.
      options: --privileged --init
    steps:
      - name: Install git
        run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates git
      - uses: actions/checkout@v4
      - name: Run the suites
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          bash .ci/run
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: logs
          path: build/logs
