#!/bin/sh
# Ensure that DIRECTORY is a virtual environment with pip and Python VERSION, whatever `python3` is.
# An environment with that version is used as it is. Any other is cleared only if this script created it.
# Usage: sh recipes/environment.sh PYTHON VERSION DIRECTORY
set -eu
python=$1
version=$2
directory=${3:?give the directory of the virtual environment}

# The marker is a line of pyvenv.cfg, so it disappears if the user creates an environment in the same directory.
OWNER_MARKER='created-by = facecli'

exit_with_error() {
    echo "$1" >&2
    exit 1
}

has_expected_version() {
    [ "$("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)" = "$version" ]
}

# Earlier releases marked their environments with the file python-3.14.
is_created_by_facecli() {
    grep -qxF "$OWNER_MARKER" "$directory/pyvenv.cfg" || [ -f "$directory/python-3.14" ]
}

if [ -e "$directory" ] && [ -n "$(ls -A "$directory" 2>&1)" ]; then
    [ -f "$directory/pyvenv.cfg" ] ||
        exit_with_error "$directory is not a virtual environment; set VENV to a new directory"
    if has_expected_version "$directory/bin/python"; then
        "$directory/bin/python" -c 'import pip' 2>/dev/null || "$directory/bin/python" -m ensurepip >/dev/null
        exit 0
    fi
    is_created_by_facecli ||
        exit_with_error "$directory does not run Python $version, and make did not create it; set VENV to a new directory"
fi

if has_expected_version "$python"; then
    "$python" -m venv --clear "$directory"
elif command -v uv >/dev/null; then
    uv venv --quiet --clear --seed --python "$version" "$directory"
else
    exit_with_error "facecli needs Python $version: install python$version, or install uv (pipx install uv), which fetches it"
fi
echo "$OWNER_MARKER" >>"$directory/pyvenv.cfg"
