# shellcheck shell=bash
# Builds what the tests of packages and of the chart install.
# The packages are built in the background, by the process `packaging_pid`.

export DIST=${CARGO_TARGET_DIR:-$PWD/target}/tmp/dist
rm -rf "$DIST"
(nice -n 19 packaging/build rpm deb image chart && RELEASE=2 packaging/build rpm deb) &
# shellcheck disable=SC2034
packaging_pid=$!

# These are debug builds in one folder, since two more release builds would take ten minutes.
install=(cargo install --quiet --locked --debug --target-dir "${DIST%/tmp/dist}")
"${install[@]}" --root "$DIST/by-path" --path agent
"${install[@]}" --root "$DIST/by-git" --git "file://$PWD"
