# shellcheck shell=bash
# Sourced by the scripts here, from the top of the tree: installs what is missing, and builds.
# Whatever does not come from apt goes under .tools/.

venv=$PWD/.tools/venv

# meson compiles through ccache where there is one. With these, the builds that pip makes in other
# folders get the objects of ours.
export CCACHE_DIR=$PWD/.tools/ccache CCACHE_MAXSIZE=1G CCACHE_DEPEND=1 CCACHE_NOHASHDIR=1

heading() {
    printf '\n== %s\n' "$*"
}

die() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 1
}

has_gpu() {
    [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]
}

is_installed() {
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

apt_get() {
    local as_root=()
    if ((EUID != 0)); then
        command -v sudo >/dev/null || die "there is no sudo; as root, run: apt-get $*"
        as_root=(sudo)
    fi
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq "$@"
}

need_packages() {
    local package missing=()
    command -v dpkg-query >/dev/null ||
        die "only Debian and Ubuntu are set up; elsewhere, get the likes of $* and use meson"
    for package; do
        is_installed "$package" || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    heading "Installing ${missing[*]}"
    apt_get update || echo "Going on with the package lists that there are" >&2
    apt_get install -y --no-install-recommends "${missing[@]}" ||
        die "cannot install ${missing[*]}"
}

# need_wheels NAME [PIP_OPTION...]: installs tools/requirements/NAME.txt, unless that is done.
need_wheels() {
    local list=tools/requirements/$1.txt installed=$venv/$1.txt
    shift
    cmp -s "$list" "$installed" && return
    heading "Installing $list"
    [[ -x $venv/bin/pip ]] || python3 -m venv "$venv" || die "cannot make $venv"
    "$venv/bin/python" -m pip install -q --disable-pip-version-check -r "$list" "$@" ||
        die "cannot install $list"
    cp "$list" "$installed"
}

is_toolkit() {
    [[ -f $1/include/cuda.h && $("$1/bin/nvcc" --version 2>/dev/null) == *"release 13."* ]]
}

# Sets $toolkit to the machine's CUDA 13 toolkit, or else to one made of NVIDIA's wheels.
need_toolkit() {
    local nvcc
    nvcc=$(command -v nvcc) || nvcc=/usr/local/cuda/bin/nvcc
    toolkit=${CUDA_HOME:-$(realpath -m "$(realpath -m "$nvcc")/../..")}
    is_toolkit "$toolkit" && return

    echo "No CUDA 13 toolkit is in $toolkit, so nvcc and the headers come from NVIDIA's wheels"
    need_wheels toolkit --upgrade --target "$venv/toolkit"
    toolkit=$venv/toolkit/nvidia/cu13
    ln -sfn lib "$toolkit/lib64" # where nvcc looks for the runtime
    is_toolkit "$toolkit" || die "the wheels left no working nvcc in $toolkit"
}

# Puts the newest cuda.h where meson looks for it. It stays apart from the toolkit, whose runtime
# must be no newer than the driver.
need_header() {
    local folder=$PWD/.tools/header
    [[ -d $folder ]] || rm -f "$venv/header.txt"
    need_wheels header --upgrade --target "$folder"
}

is_criu() {
    local version
    version=$("$1" --version 2>/dev/null | grep -oP '^Version: \K[\d.]+') && [[ $version != 4.3 ]] &&
        printf '%s\n' 4.2 "$version" | sort --version-sort --check=quiet
}

# Keeps Debian's packages too, so that check-install downloads nothing.
unpack_criu() {
    local packages=$PWD/.tools/criu-packages
    [[ -d $packages ]] || rm -rf .tools/criu
    need_packages curl
    GPUSNAP_PACKAGES=$packages tools/get-criu .tools/criu
}

# Exports GPUSNAP_CRIU: the one that it names, or the machine's, or else one under .tools/.
need_criu() {
    local own=$PWD/.tools/criu
    for GPUSNAP_CRIU in "${GPUSNAP_CRIU:-criu}" "$own/criu"; do
        export GPUSNAP_CRIU
        is_criu "$GPUSNAP_CRIU" && return
    done
    heading "Unpacking CRIU into $own"
    unpack_criu || die "cannot get CRIU 4.2; name one in GPUSNAP_CRIU"
}

# Unpacks rclone and SeaweedFS where the tests look for them.
need_storage() {
    need_packages ca-certificates curl unzip zstd
    tools/get-storage .tools/storage || die "cannot get rclone and SeaweedFS from conda-forge"
}

# Unpacks Kubernetes and Slurm for tests/cluster, and installs the libraries that they load.
need_cluster() {
    GPUSNAP_CRIU=$PWD/.tools/criu/criu need_criu # which also runs in an image
    need_packages libhwloc15 libjson-c5 libmunge2 libnuma1 libseccomp2 openssl
    [[ -f .tools/cluster/packages ]] || apt_get update
    tools/scripts/get-cluster .tools/cluster || die "cannot get Kubernetes and Slurm"
}

# Apart from the other packages, whose versions it would change.
need_litellm() {
    local folder=$PWD/.tools/litellm
    [[ -d $folder ]] || rm -f "$venv/litellm.txt"
    need_wheels litellm --upgrade --no-compile --target "$folder"
}

# The frameworks and servers that tests/gpu runs. llama.cpp borrows PyTorch's CUDA libraries.
need_gpu_tools() {
    need_packages ca-certificates curl python3-dev unzip zstd # Triton compiles against Python.h
    need_wheels gpu
    tools/get-llama .tools/llama "$venv"/lib/python3*/site-packages/nvidia/cu13/lib ||
        die "cannot get llama.cpp from conda-forge"
}

# What tools/scripts/check-install takes. Call it before a tree is configured, or meson will not use ccache.
need_install_tools() {
    need_packages ccache curl dpkg-dev git mandoc zsh
    need_wheels install
    unpack_criu || die "cannot get CRIU"
}

need_build_tools() {
    need_packages build-essential ninja-build pkg-config python3 python3-venv \
        libjansson-dev liblz4-dev libmd-dev libutf8proc-dev libxxhash-dev libyaml-dev \
        libzstd-dev uthash-dev
    need_wheels build
    need_toolkit
    need_header
}

# configure FOLDER [MESON_OPTION...]: leaves alone a folder that is configured already.
configure() {
    [[ -f $1/build.ninja ]] || "$venv/bin/meson" setup "$@" -Dtoolkit="$toolkit"
}
