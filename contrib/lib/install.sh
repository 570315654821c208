# shellcheck shell=bash
# Installs Debian packages and conda-forge environments, saying what it installs.

# shellcheck source=contrib/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

as_ordinary_user() {
    if ((EUID == 0)); then
        setpriv --reuid=nobody --regid=nogroup --clear-groups "$@"
    else
        "$@"
    fi
}

apt_install() {
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300)
    if ((EUID != 0)) && ! command -v sudo >/dev/null; then
        say "Neither root nor sudo is available. Ask for: apt-get install $*"
        return 1
    fi
    # An update fails as a whole for one unreachable source, while the install may still work.
    quietly "$CACHE/apt.log" as_root "${apt[@]}" update || true
    quietly "$CACHE/apt.log" as_root "${apt[@]}" install --yes --no-install-recommends "$@"
}

# need_packages PACKAGE...: installs those that are missing.
need_packages() {
    local package missing=()
    if ! command -v apt-get >/dev/null; then
        say "This is not Debian or Ubuntu; going on as if these were installed: $*"
        return
    fi
    for package; do
        dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null |
            grep -qx installed || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing with apt: ${missing[*]}"
    with_lock "$CACHE/apt.lock" apt_install "${missing[@]}"
}

create_python_environment() {
    local prefix=$CACHE/$1
    [[ $(cat "$prefix/.laneway" 2>/dev/null) == "${*:2}" ]] && return
    need_packages python3-venv || return
    say "Installing with pip into $prefix: ${*:2}"
    quietly "$prefix.log" python3 -m venv --clear "$prefix" &&
        quietly "$prefix.log" "$prefix/bin/pip" install "${@:2}" &&
        echo "${*:2}" >"$prefix/.laneway"
}

# need_python NAME REQUIREMENT...: makes the virtual environment $CACHE/NAME, or fails.
need_python() {
    with_lock "$CACHE/$1.lock" create_python_environment "$@"
}

# Debian has no conda client. The conda project's own Python library can install one.
install_micromamba() {
    [[ -x $CACHE/micromamba/bin/micromamba ]] && return
    need_packages ca-certificates && need_python rattler 'py-rattler~=0.28.0' || return
    say "Installing from conda-forge into $CACHE/micromamba: micromamba"
    quietly "$CACHE/micromamba.log" "$CACHE/rattler/bin/python" \
        "$ROOT/contrib/lib/install_micromamba.py" "$CACHE/micromamba"
}

find_conda() {
    command -v micromamba || command -v mamba || command -v conda || {
        with_lock "$CACHE/micromamba.lock" install_micromamba &&
            echo "$CACHE/micromamba/bin/micromamba"
    }
}

create_conda_environment() {
    local name=$1 conda
    # The stamp is written last, so an interrupted install is made again.
    [[ $(cat "$CACHE/$name/.laneway" 2>/dev/null) == "${*:2}" ]] && return
    if ! conda=$(find_conda); then
        say "conda-forge's ${*:2} cannot be installed: put micromamba, mamba or conda on PATH"
        return 1
    fi
    say "Installing from conda-forge into $CACHE/$name: ${*:2}"
    local action=create
    [[ -d $CACHE/$name/conda-meta ]] && action=install
    quietly "$CACHE/$name.log" "$conda" "$action" --yes --prefix "$CACHE/$name" \
        --override-channels --channel conda-forge "${@:2}" &&
        echo "${*:2}" >"$CACHE/$name/.laneway"
}

# need_conda NAME SPEC...: makes the environment $CACHE/NAME, or says why not and fails.
need_conda() {
    with_lock "$CACHE/$1.lock" create_conda_environment "$@"
}

# need_stock_ucx: sets STOCK_UCX to the prefix of UCX 1.22, the reference.
need_stock_ucx() {
    # shellcheck disable=SC2034 # the result
    STOCK_UCX=$CACHE/ucx-1.22
    need_conda ucx-1.22 ucx=1.22
}
