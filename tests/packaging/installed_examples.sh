#!/usr/bin/env bash
# Installs a build, builds both examples against it, and sees each resume exactly after a crash.
# usage: installed_examples.sh CMAKE BUILD_DIRECTORY LIBDIR
set -euxo pipefail
cmake=$1 build=$2 libdir=$3
examples=$(cd "$(dirname "${BASH_SOURCE[0]}")/../../examples" && pwd)

work=$(mktemp -d)
prefix=$work/prefix
export CKPTD_SOCKET=$work/ckptd.sock CKPTD_CONFIG=$work/ckptd.toml
trap 'if [[ -S $CKPTD_SOCKET ]]; then "$prefix/bin/ckpt" stop --force; fi; rm -rf "$work"' EXIT
touch "$CKPTD_CONFIG"

"$cmake" --install "$build" --component native --prefix "$prefix"
"$cmake" -S "$examples/cpp" -B "$work/cpp" -DCMAKE_PREFIX_PATH="$prefix"
"$cmake" --build "$work/cpp"
mkdir "$work/c"
cp "$examples"/c/{Makefile,trainer.c} "$work/c"
PKG_CONFIG_PATH=$prefix/$libdir/pkgconfig make -C "$work/c"

# The prefix is not on the PATH: the library must find the daemon that was installed beside it.
for language in cpp c; do
  cd "$work/$language"
  ./trainer steady > steady.out
  if ./trainer crashed 120; then exit 1; fi
  ./trainer crashed > resumed.out
  grep -E '^resumed after step [1-9]' resumed.out
  weights=$(grep '^weights' steady.out)
  grep -Fx "$weights" resumed.out
  "$prefix/bin/ckpt" verify crashed
done
