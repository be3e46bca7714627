name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # The tests need the compilers of Debian 12, since they compare built GPU code byte for byte.
    container:
      image: rust:1.95-bookworm
      # The tests kill processes and look for what is left, so something must reap orphans.
      # The network tests make namespaces and TUN devices.
      options: --init --cap-add SYS_ADMIN --cap-add NET_ADMIN --device /dev/net/tun
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: apt-get update && apt-get install --yes --no-install-recommends python3-pip
      - run: .ci/run
