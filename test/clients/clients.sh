# shellcheck shell=bash
# Installs the stock clients and builds the test programs with them. Source it after suite.sh.

CLIENTS=$ROOT/test/clients
PROGRAMS=$BUILDS/clients

# Prints the prefix of a conda-forge client.
client_prefix() {
    echo "$CACHE/${1#conda-}-5"
}

# client_tool CLIENT TOOL: prints the command for mpicc, mpiexec or oshcc.
client_tool() {
    case $1:$2 in
    debian-openmpi:oshcc) echo /usr/bin/oshcc ;;
    debian-openmpi:* | debian-mpich:*) echo "$2.${1#debian-}" ;;
    conda-openmpi:* | conda-mpich:*) echo "$(client_prefix "$1")/bin/$2" ;;
    *) die "no client '$1'; choose debian-openmpi, debian-mpich, conda-openmpi or conda-mpich" ;;
    esac
}

install_client() {
    case $1 in
    debian-openmpi) need_packages openmpi-bin libopenmpi-dev ;;
    debian-mpich) need_packages mpich libmpich-dev ;;
    *) need_conda "${1#conda-}-5" "${1#conda-}=5.0" mpi4py=4.1 numpy python=3.12 ucx=1.22 ;;
    esac
}

# Without its dependencies, which are PyTorch and a second copy for CUDA 13.
need_nixl() {
    need_python nixl --no-deps nixl==1.5.2 nixl-cu12==1.5.2 numpy
}

need_ucxx() {
    need_python ucxx ucxx-cu12==0.52.0 distributed-ucxx-cu12==0.52.0 pandas pyarrow
}

# example_prints LINE ENVIRONMENT EXAMPLE: runs an installed example, as a user would.
example_prints() {
    isolated 200 "$PREFIX/bin/laneway-run" "$CACHE/$2/bin/python" \
        "$PREFIX/share/doc/laneway/examples/$3" | tee "$SCRATCH/output"
    grep -qxF "$1" "$SCRATCH/output"
}

# compile OUTPUT COMPILER ARGUMENT...: in one step, because another suite may be running OUTPUT.
compile() {
    mkdir -p "$(dirname "$1")"
    OMPI_CC=gcc OSHMEM_CC=gcc MPICH_CC=gcc "${@:2}" -std=gnu11 -O2 -g -Wall -pthread -o "$1.$$" &&
        mv "$1.$$" "$1"
}

# need_client CLIENT: installs it. If that fails for a conda-forge one, records a skip and fails.
need_client() {
    if ! install_client "$1"; then
        [[ $1 == conda-* ]] || die "$1 could not be installed"
        skip_case "$1" "it could not be installed from conda-forge"
        return 1
    fi
    need_packages python3 && compile "$PROGRAMS/save_maps.so" gcc -shared -fPIC "$CLIENTS/save_maps.c" ||
        exit
}

# build_program CLIENT NAME: builds mpi_test, shmem_test or ucc_test as $PROGRAMS/CLIENT/NAME.
build_program() {
    local compiler=mpicc flags=()
    if [[ $2 == shmem_test ]]; then compiler=oshcc; fi
    if [[ $1 == conda-* ]]; then flags=("-Wl,-rpath,$(client_prefix "$1")/lib"); fi
    # Open MPI 5 picks a lock's owner from its address, so a static one must not move between ranks.
    if [[ $1 == conda-openmpi && $2 == shmem_test ]]; then flags+=(-no-pie); fi
    compile "$PROGRAMS/$1/$2" "$(client_tool "$1" $compiler)" "$CLIENTS/harness.c" \
        "$CLIENTS/${2%_test}"_*.c "${flags[@]}"
}

# job CLIENT NETWORK RANKS SECONDS PROGRAM...: see the script of that name.
job() {
    "$CLIENTS/job" "$PREFIX" "$@"
}

# run_program CLIENT NETWORK RANKS NAME ARGUMENT...: every rank must finalize, and the library must
# have nothing to complain of.
run_program() {
    local output=$SCRATCH/output
    job "$1" "$2" "$3" "${JOB_SECONDS:-120}" "$PROGRAMS/$1/$4" "${@:5}" 2>&1 | tee "$output"
    (($(grep -o 'rank [0-9]* finalized' "$output" | wc -l) == $3)) || die "a rank did not finalize"
    if grep -qE 'WARN|ERROR' "$output"; then die "the job printed a warning or an error"; fi
}

# run_mpi_test CLIENT: the cases that every MPI goes through.
run_mpi_test() {
    local network ranks counts=(2 3 8)
    if $SHORT; then counts=(3); fi
    build_program "$1" mpi_test
    for network in shm tcp; do
        for ranks in "${counts[@]}"; do
            # Left to laneway-run, Open MPI would serve allocated windows by itself.
            OMPI_MCA_osc=ucx run_function "$1 $network $ranks ranks" \
                run_program "$1" $network "$ranks" mpi_test
        done
        $SHORT || run_function "$1 $network threads" run_program "$1" $network 2 mpi_test --threads
    done
    run_function "$1 two-hosts 4 ranks" run_program "$1" two-hosts 4 mpi_test
}
