# Shared by the ci/ scripts: the ARM targets, the tool cache and small functions.
# Sourcing it moves to the project root and puts the cached tools on PATH.
# shellcheck shell=bash disable=SC2034

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

say() { echo "ci/${0##*/}: $*" >&2; }
die() { say "$@"; exit 2; }
have() { command -v "$1" >/dev/null; }
as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

rust_version=$(rustc -V | cut -d' ' -f2)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/framecheck/rust-$rust_version
export PATH=$PATH:$cache/bin
arm_architectures=(aarch64 arm)

# Describes the architecture $1 in variables. On an arm64 host, Debian's native
# gcc also answers to aarch64-linux-gnu-gcc.
select_target() {
    case $1 in
    aarch64) triple=aarch64-unknown-linux-gnu gnu=aarch64-linux-gnu debian_arch=arm64 ;;
    arm) triple=armv7-unknown-linux-gnueabihf gnu=arm-linux-gnueabihf debian_arch=armhf ;;
    *) die "expected aarch64 or arm, got '$1'" ;;
    esac
    qemu=qemu-$1
    sysroot=$cache/sysroot-$1
    cargo_target=CARGO_TARGET_$(tr a-z- A-Z_ <<<"$triple")
    if [[ $(uname -m) == "$1" ]]; then
        compiler_packages=(gcc libc6-dev)
        libc_root=/
    else
        compiler_packages=("gcc-$gnu" "libc6-dev-$debian_arch-cross")
        libc_root=/usr/$gnu
    fi
}

# Whether the toolchain itself has the selected target's std.
std_installed() {
    compgen -G "$(rustc --print target-libdir --target "$triple")/libstd-*.rlib" >/dev/null
}

# Makes the selected target's std visible to cargo. Cargo ignores per-target flags
# when the general variable is set, so the general one is extended in that case.
use_std() {
    if std_installed; then return; fi
    [[ -d $sysroot ]] || die "no Rust std for $triple: run ci/setup ${qemu#qemu-}"
    local name
    for name in RUSTFLAGS RUSTDOCFLAGS; do
        [[ -v $name ]] || name=${cargo_target}_$name
        export "$name=${!name:+${!name} }--sysroot $sysroot"
    done
}
