#!/usr/bin/env bash
# Usage: reuse_object.sh FOLDER COMPILER ARGUMENTS... -o OBJECT
# Compiles, unless FOLDER has the object for the same options and the same preprocessed text.
set -euo pipefail
folder=$1 command=("${@:2:$#-3}") object=${*: -1}

# Definitions and paths count only through what they do to the text.
options=$(printf '%s\n' "${command[@]}" | grep -v -e '^-D' -e /)
kept=$folder/$({ echo "$options" && "${command[@]}" -E -P; } | sha256sum | cut -c -32).o
[[ -e $kept ]] || {
  "${command[@]}" -o "$kept.$$"
  mv "$kept.$$" "$kept"
}
cp "$kept" "$object"
