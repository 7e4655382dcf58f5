# Sourced by the other scripts, from the top of the checkout. Finds or makes what they run with.

# Packages are installed without bytecode. Only the modules that are used get it, once.
unset PYTHONDONTWRITEBYTECODE

# The checked build asserts the lock order and the heap's invariants. No test depends on its speed.
CHECKED_FLAGS="-O0 -Werror -DIPCRC_CHECKED"

say() { echo "$(basename "$0"): $*" >&2; }

# start COMMAND...: runs the command in the background, where Ctrl-C still reaches it.
started=()
start() {
  (
    trap - INT
    "$@"
  ) &
  started+=($!)
}

# finish: waits for all that were started, and fails if any of them did.
finish() {
  local pid status=0
  for pid in "${started[@]}"; do wait "$pid" || status=$?; done
  started=()
  return "$status"
}

# run_pytest PYTHON ARGUMENT...: on every core, and one more process since tests often wait.
run_pytest() {
  "$1" -m pytest -q --numprocesses="$(($(nproc) < 8 ? $(nproc) + 1 : 8))" --dist=worksteal "${@:2}"
}

# run_selected PYTHON ARGUMENT...: as run_pytest, but it is no failure if no test is selected.
run_selected() { run_pytest "$@" || [ $? = 5 ]; }

# has_packages PYTHON REQUIREMENT...: each is a name, or name==version. `torch` means 2.11 or later.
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
    if pinned and version != pinned:
        sys.exit(1)
    if name == "torch" and [int(number) for number in re.findall(r"\d+", version)[:2]] < [2, 11]:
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

# make_environment FOLDER: a virtual environment of the active Python, unless it is there already.
make_environment() {
  [ -e "$1/made" ] && return
  need_debian_package python3-venv python3 -c 'import ensurepip'
  python3 -m venv --clear "$1"
  touch "$1/made"
}

pip_install() {
  "$1" -m pip install --quiet --quiet --disable-pip-version-check --no-compile "${@:2}"
}

# install_packages PYTHON REQUIREMENT...: with uv, which takes a fraction of pip's time. It does not
# read pip's settings, so it is given pip's index, and pip takes over if it fails.
install_packages() {
  local index
  index=${PIP_INDEX_URL:-$("$1" -m pip config get global.index-url 2>/dev/null || true)}
  # uv links files from its cache if both are on one file system, and copies them otherwise.
  pip_install "$1" uv &&
    UV_CACHE_DIR=${UV_CACHE_DIR:-$PWD/build/uv} \
      "$1" -m uv pip install --quiet --python "$1" ${index:+--default-index "$index"} "${@:2}" ||
    pip_install "$@"
}

# use_python REQUIREMENT...: sets $python to the active one if it has torch and these. Otherwise it
# makes build/env, which borrows the active torch if there is one, and installs only what is missing.
use_python() {
  need_debian_package g++ command -v "${CXX:-c++}"
  python=$(command -v python3)
  has_packages "$python" torch "$@" && return

  local active=$python borrowed=""
  if has_packages "$active" torch; then
    borrowed=$("$active" -c 'from importlib import metadata as m; print(m.distribution("torch").locate_file(""))')
  fi
  local folder=$PWD/build/env/$(echo "$active $borrowed" | cksum | cut -d' ' -f1)
  python=$folder/bin/python3
  make_environment "$folder"
  echo "$borrowed" >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
  if ! has_packages "$python" torch; then
    say "installing torch into ${folder#"$PWD"/}"
    # With pip, whose settings may offer a CPU-only build of this version, which is far smaller.
    if command -v nvidia-smi >/dev/null; then
      pip_install "$python" 'torch>=2.11'
    else
      pip_install "$python" torch==2.13.0
    fi
  fi
  if ! has_packages "$python" "$@"; then
    say "installing $* into ${folder#"$PWD"/}"
    # uv does not see borrowed packages, and would hide them behind other versions.
    if [ -n "$borrowed" ]; then pip_install "$python" "$@"; else install_packages "$python" "$@"; fi
  fi
}
