# Sourced by the other scripts: enters the checkout and makes .venv match the project's files.
# PYTHON chooses the interpreter of a new .venv, in place of the one in .python-version.
caller_directory=$PWD
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Python compiles the few modules that are imported much faster than pip would compile them all.
unset PYTHONDONTWRITEBYTECODE

create_environment() {  # create_environment DIRECTORY; replaces one whose Python is too old
  local version
  version=$(cat .python-version)
  if [ ! -x "$1/bin/pip" ] ||
    ! "$1/bin/python" -c "import sys; sys.exit(sys.version_info < (${version/./, }))"; then
    "${PYTHON:-python$version}" -m venv --clear "$1"
  fi
}

install_project() {  # install_project '.[EXTRAS]'
  local fingerprint_file=".venv/.installed-${1//[^a-z]/}"
  local expected_fingerprint
  expected_fingerprint=$(pwd; cat requirements.txt pyproject.toml)
  create_environment .venv
  if [ ! -f "$fingerprint_file" ] || [ "$(cat "$fingerprint_file")" != "$expected_fingerprint" ]; then
    echo "Installing into .venv; the first time takes a few minutes." >&2
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --editable "$1"
    echo "$expected_fingerprint" > "$fingerprint_file"
  fi
}
