# shellcheck shell=bash
# Configures, builds and installs variants of the tree under build/.

# shellcheck source=contrib/lib/install.sh
source "$(dirname "${BASH_SOURCE[0]}")/install.sh"
# shellcheck source=contrib/lib/dependencies.sh
source "$ROOT/contrib/lib/dependencies.sh"

# Lets variants and checkouts share compiled objects.
export CCACHE_BASEDIR=$ROOT CCACHE_NOHASHDIR=1

generate_configure() {
    [[ -x $ROOT/configure && -f $ROOT/Makefile.in ]] &&
        [[ -z $(find "$ROOT/configure.ac" "$ROOT/config/m4" -type f -newer "$ROOT/configure") ]] &&
        return
    quietly "$BUILDS/autogen.log" "$ROOT/autogen.sh" && touch "$ROOT/configure"
}

configure_tree() {
    local options=(--prefix="$PREFIX" "${CONFIGURE_OPTIONS[@]}")
    if command -v ccache >/dev/null; then
        options=(CC="ccache ${CC:-gcc}" CXX="ccache ${CXX:-g++}" "${options[@]}")
    fi
    with_lock "$BUILDS/autogen.lock" generate_configure || return
    [[ -f $BUILD/Makefile && $(cat "$BUILD/options" 2>/dev/null) == "${options[*]}" ]] && return
    # Make does not notice a change of flags, so nothing built with the old ones may stay.
    rm -rf "$BUILD" && mkdir -p "$BUILD" && cd "$BUILD" &&
        quietly "$BUILD/configure.log" "$ROOT/configure" "${options[@]}" &&
        echo "${options[*]}" >"$BUILD/options"
}

# Debian's MPIs bring UCX 1.13, which would silently stand in for a header or library of ours.
refuse_system_ucx() {
    local found
    found=$(
        grep -rhoE --include='*.Po' --include='*.Plo' \
            '/usr/(local/)?include/uc[mpst]/[^ :]*' "$BUILD" | sort -u
        find "$PREFIX" -type f -perm -u+x -exec env -u LD_LIBRARY_PATH ldd {} + 2>/dev/null |
            grep -E 'libuc[mpst]\.so\.0 => /' | grep -vF "=> $PREFIX/" | sort -u
    ) || true
    [[ -z $found ]] && return
    say "The build in $BUILD uses another UCX:"$'\n'"$found"
    return 1
}

build_tree() {
    # `all` starts a make of its own, and installing relinks the libraries, so neither can share a
    # parallel make with what links to them.
    configure_tree && quietly "$BUILD/make.log" make -C "$BUILD" -j"$JOBS" all &&
        quietly "$BUILD/make.log" make -C "$BUILD" -j"$JOBS" "${@:-all}" &&
        quietly "$BUILD/install.log" make -C "$BUILD" install &&
        refuse_system_ucx
}

# Sets BUILD, PREFIX and CONFIGURE_OPTIONS, and installs the variant's dependencies.
select_variant() {
    BUILD=$BUILDS/$1
    PREFIX=$BUILD/prefix
    case $1 in
    default | demo) CONFIGURE_OPTIONS=() ;;
    asan) CONFIGURE_OPTIONS=("--with-sanitizer=address,undefined" "CFLAGS=-O1 -g" CXXFLAGS=-g1) ;;
    tsan) CONFIGURE_OPTIONS=(--with-sanitizer=thread "CFLAGS=-O1 -g" CXXFLAGS=-g1) ;;
    werror) CONFIGURE_OPTIONS=(--enable-werror CFLAGS=-O2 CXXFLAGS=-O0) ;;
    *) die "no build variant '$1'; add it to select_variant in contrib/lib/build.sh" ;;
    esac
    if [[ $1 == demo ]]; then need_core_dependencies; else need_all_dependencies; fi
}

# need_build VARIANT [TARGET...]: builds and installs the variant, and makes the other targets.
# Sets BUILD to the build tree and PREFIX to the installed one.
need_build() {
    select_variant "$1" || return
    say "Building ${BUILD#"$ROOT"/}"
    with_lock "$BUILD.lock" build_tree "${@:2}"
}
