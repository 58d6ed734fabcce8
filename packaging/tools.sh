# shellcheck shell=bash
# The tools that Debian lacks, installed into cargo's target folder and put on PATH.

target=${CARGO_TARGET_DIR:-$PWD/target}
PATH=$PATH:$target/zig/bin:$target/helm/bin

need_zig() {
  PATH=$target/zig/bin:$PATH
  [[ ! -x $target/zig/bin/cargo-zigbuild ]] || return 0
  tests/install :python3-venv
  python3 -m venv "$target/zig"
  "$target/zig/bin/pip" install --quiet --disable-pip-version-check cargo-zigbuild==0.24.1 ziglang==0.17.1
}

# conda FOLDER PACKAGE...
conda() {
  command -v micromamba >/dev/null || { echo "install micromamba, and run this again" >&2; exit 1; }
  micromamba create -yq -p "$target/$1" --override-channels -c conda-forge "${@:2}"
}

need_cargo_deny() {
  PATH=$target/cargo-deny/bin:$PATH
  [[ -x $target/cargo-deny/bin/cargo-deny ]] || conda cargo-deny cargo-deny=0.19
}

need_helm() { command -v helm >/dev/null || conda helm kubernetes-helm; }
