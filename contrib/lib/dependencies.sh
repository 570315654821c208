# shellcheck shell=bash
# What the builds under build/ depend on. A suite installs the rest of what it needs by itself.

# Enough for the libraries and the tools.
need_core_dependencies() {
    need_packages gcc g++ libc6-dev make autoconf automake libtool pkg-config libnuma-dev iproute2
}

# Everything that the tested builds have: add an optional part's packages and options here.
# An entry that cannot be had everywhere must not fail, so that the build goes on without it:
#     if need_conda NAME SPEC; then CONFIGURE_OPTIONS+=(--with-NAME="$CACHE/NAME"); fi
need_all_dependencies() {
    need_core_dependencies || return
    need_packages libgtest-dev ccache || return
    need_packages libssl-dev || true
    need_packages libibverbs-dev librdmacm-dev valgrind || true
    need_packages libhsa-runtime-dev libze-dev || true
    if need_conda cuda-headers cuda-cudart-dev cuda-driver-dev cuda-crt-dev_linux-64; then
        CONFIGURE_OPTIONS+=(--with-cuda="$CACHE/cuda-headers")
    fi
}
