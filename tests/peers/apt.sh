# shellcheck shell=bash
# Sourced by tests/run and .ci/run.

# Installs the given Debian packages. Without apt-get or root access, it prints the command to run and fails.
apt_install() {
    (($# > 0)) || return 0
    local as_root=()
    ((EUID == 0)) || as_root=(sudo -n)
    if ! command -v apt-get >/dev/null || ! "${as_root[@]}" true 2>/dev/null; then
        echo "System packages are missing. Install them and run this again: sudo apt-get install $*" >&2
        return 1
    fi
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}
