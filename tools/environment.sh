# Sourced by the other scripts, from the top of the checkout. Finds or makes what they run with.

# Packages are installed without bytecode. Only the modules that are used get it, once.
unset PYTHONDONTWRITEBYTECODE

say() { echo "$(basename "$0"): $*" >&2; }

# run_pytest PYTHON ARGUMENT...: on every core, and one more process since tests often wait.
run_pytest() {
  "$1" -m pytest -q --numprocesses="$(($(nproc) < 8 ? $(nproc) + 1 : 8))" --dist=worksteal "${@:2}"
}

# has_packages PYTHON REQUIREMENT...: each is a name, or name==version. `torch` means a supported one.
has_packages() {
  "$1" - "${@:2}" <<'PYTHON'
import re
import sys
from importlib import metadata

for requirement in sys.argv[1:]:
    name, _, pinned = requirement.partition("==")
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        sys.exit(1)
    if pinned and version != pinned or name == "torch" and not re.match(r"2\.1[1-4]\.", version):
        sys.exit(1)
PYTHON
}

# need_debian_package PACKAGE COMMAND...: installs the package if the command fails, and if it can.
need_debian_package() {
  "${@:2}" >/dev/null 2>&1 && return
  if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    say "this needs $1. Install it (sudo apt install $1), and run this again."
    exit 1
  fi
  say "installing $1"
  apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$1" >/dev/null
}

# use_python REQUIREMENT...: sets $python to the active one if it has torch and these. Otherwise it
# makes build/env, which borrows the active torch if there is one, and installs only what is missing.
use_python() {
  need_debian_package g++ command -v "${CXX:-c++}"
  python=$(command -v python3)
  has_packages "$python" torch "$@" && return

  local active=$python borrowed="" wanted=("$@")
  if has_packages "$active" torch; then
    borrowed=$("$active" -c 'from importlib import metadata as m; print(m.distribution("torch").locate_file(""))')
  fi
  local folder=$PWD/build/env/$(echo "$active $borrowed" | cksum | cut -d' ' -f1)
  python=$folder/bin/python3
  if [ ! -e "$folder/made" ]; then
    need_debian_package python3-venv "$active" -c 'import ensurepip'
    "$active" -m venv --clear "$folder"
    echo "$borrowed" >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
    touch "$folder/made"
  fi
  if ! has_packages "$python" torch; then
    command -v nvidia-smi >/dev/null && wanted+=('torch>=2.11,<2.15') || wanted+=(torch==2.13.0)
  fi
  if ! has_packages "$python" torch "$@"; then
    say "installing ${wanted[*]} into ${folder#"$PWD"/}"
    "$python" -m pip install --quiet --disable-pip-version-check --no-compile "${wanted[@]}"
  fi
}
