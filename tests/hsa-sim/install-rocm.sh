#!/bin/bash
# Installs AMD's HIP runtime and hipRTC into a folder, unless they are there.
set -euo pipefail

exec "$(dirname "$0")/../support/install-conda.sh" "${1:?usage: install-rocm.sh FOLDER}" \
    hip-runtime-amd=6.3.3 rocm-device-libs
