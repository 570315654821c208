#!/bin/sh
# Generates configure. Needs autoconf, automake, libtool and pkg-config.
set -eu
cd "$(dirname "$0")"
autoreconf --install
