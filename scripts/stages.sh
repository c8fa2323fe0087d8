# Named, timed steps for the scripts that source this. A step that fails ends the script.

started_stages=()

# stage NAME COMMAND...  `set -e` does not reach into a function that is run this way: join its steps with &&.
stage() {
  local TIMEFORMAT="== $1: %0lR, with %0lU user and %0lS system time" status=0
  echo "== $1"
  { time "${@:2}" 2>&3 || status=$?; } 3>&2 2>&1
  [ $status = 0 ] || echo "== $1 FAILED with status $status"
  return $status
}

# The same in the background. Its output is held back until finish_stages.
start_stage() {
  local log
  log=$(mktemp)
  set -m  # a process group of its own, so that all of it can be ended
  stage "$@" >"$log" 2>&1 </dev/null &
  set +m
  started_stages+=("$! $log")
}

finish_stages() {
  local pid log status=0
  while [ ${#started_stages[@]} -gt 0 ]; do
    read -r pid log <<<"${started_stages[0]}"
    wait "$pid" || status=$?
    started_stages=("${started_stages[@]:1}")
    cat "$log"
    rm "$log"
  done
  return $status
}

abandon_stages() {
  local entry
  for entry in "${started_stages[@]}"; do
    kill -- "-${entry%% *}" 2>/dev/null || true
    rm "${entry#* }"
  done
}
trap abandon_stages EXIT

# With these variables ccache serves any checkout of the same source, and the wheel's build too.
build_preset() {
  cmake --preset "$1" --log-level=WARNING >/dev/null &&
    CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1 cmake --build --preset "$1" -- --quiet
}
