#!/usr/bin/env bash
# Builds the simulator, and puts its libraries in a folder under the vendor's names.
set -euo pipefail
folder=${1:?usage: $0 FOLDER}
manifest=(--manifest-path "$(dirname "$0")/Cargo.toml")

cargo build "${manifest[@]}" --quiet -p couloir-sim-acl -p couloir-sim-gmem -p couloir-sim-hccl
target=$(cargo metadata "${manifest[@]}" --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/')
for name in ascendcl gmem hccl; do
    install -D -m 755 "$target/debug/libsimulated_$name.so" "$folder/lib$name.so"
done
"$(dirname "$0")/companions/build.sh" "$folder"
