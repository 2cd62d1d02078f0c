#!/usr/bin/env bash
# Installs the newest wheel beside this file on a cluster's node, with the extras in $1. cluster.yaml calls it.
set -euo pipefail
cd "$(dirname "$0")"
wheel="$(ls -t mvdist-*.whl | head -n 1)"
python -m pip install --constraint constraints.txt "./$wheel[$1]"
# pip keeps an installed wheel of the same version, which would be the code of the last `ray up`.
python -m pip install --force-reinstall --no-deps "./$wheel"
