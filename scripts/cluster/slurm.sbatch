#!/usr/bin/env bash
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=512G
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@300
#
# Starts a Ray cluster on the allocation and trains on it. Arguments go to the trainer:
#
#   sbatch --nodes=4 scripts/cluster/slurm.sbatch actor_rollout_ref.model.path=MODEL data.train_files=FILE
#
# LOCKSTEP_PYTHON is the interpreter that has Lockstep, at the same path on every node (default .venv/bin/python).
# LOCKSTEP_START_TIMEOUT is how many seconds all nodes have to join (default 300).
set -euo pipefail

fail() {
  echo "Error: $*" >&2
  exit 1
}

[ -n "${SLURM_JOB_ID:-}" ] || fail "Submit this script with sbatch."
python=${LOCKSTEP_PYTHON:-$PWD/.venv/bin/python}
command -v "$python" >/dev/null || fail "There is no $python. Run scripts/setup, or set LOCKSTEP_PYTHON."
timeout=${LOCKSTEP_START_TIMEOUT:-300}
[[ $timeout =~ ^[1-9][0-9]*$ ]] || fail "LOCKSTEP_START_TIMEOUT must be a number of seconds, not $timeout."
nodes=$SLURM_JOB_NUM_NODES
cpus=${SLURM_CPUS_PER_TASK:-1}
gpus=${SLURM_GPUS_ON_NODE:-0}
head=$SLURMD_NODENAME

# The token travels in the environment: other users of a node can read command lines.
unset RAY_ADDRESS RAY_AUTH_TOKEN_PATH
RAY_AUTH_TOKEN=$("$python" -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 PYTHONUNBUFFERED=1

# Not under TMPDIR: Ray keeps sockets here, and a socket's path may have only 107 bytes.
folder=$(mktemp --directory /tmp/lockstep-XXXXXXXX)
step=(srun --ntasks-per-node=1 --cpus-per-task="$cpus" --export=ALL --kill-on-bad-exit=1)
ray_steps=()

# Ending an srun ends its step, and so the Ray processes of this job alone.
clean_up() {
  local status=$? children
  trap '' INT TERM
  mapfile -t children < <(jobs -pr)
  [ ${#children[@]} = 0 ] || kill "${children[@]}" 2>/dev/null || true
  wait
  if [ "$status" = 0 ]; then
    "${step[@]}" --nodes="$nodes" --ntasks="$nodes" --overlap rm -rf "$folder" || true
  else
    echo "Ray's logs are in $folder on each node." >&2
  fi
  exit "$status"
}
trap clean_up EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

check_ray() {
  local pid
  for pid in "${ray_steps[@]}"; do
    kill -0 "$pid" 2>/dev/null || fail "Ray ended on one of the nodes."
  done
}

# Runs a command for as long as Ray lives, and returns its status.
run_on_ray() {
  "$@" &
  local pid=$!
  # The trainer saves on SIGTERM, and needs Ray for that.
  # shellcheck disable=SC2064 # The pid is meant to be filled in now.
  trap "kill -TERM $pid 2>/dev/null || exit 143" TERM
  while kill -0 "$pid" 2>/dev/null; do
    check_ray
    sleep 1 || true
  done
  wait "$pid"
}

# Every request holds a socket, and a step may start with a soft limit of 1,024 open files. Each node raises its own.
# Port 0 is any free port. The ports that are not named here are chosen that way by default.
# shellcheck disable=SC2016 # Each node's own shell expands it.
ray_start=(
  bash -c 'ulimit -Sn hard && exec "$@"' bash
  "$python" -m ray.scripts.scripts start --block --temp-dir="$folder" --num-cpus="$cpus" --num-gpus="$gpus"
  --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0
)
# Ray Client's server can be neither turned off nor given port 0.
client_port=$("$python" -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])')
# Without this file in its HOME, the head asks cloud metadata addresses where it runs, even with usage statistics off.
echo '{}' >"$folder/ray_bootstrap_config.yaml"

deadline=$((SECONDS + timeout))
"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$head" \
  env HOME="$folder" PYTHONUSERBASE="${PYTHONUSERBASE:-$HOME/.local}" DASHBOARD_METRIC_PORT=0 AUTOSCALER_METRIC_PORT=0 \
  "${ray_start[@]}" --head --port=0 --ray-client-server-port="$client_port" \
  --include-dashboard=false --disable-usage-stats &
ray_steps+=($!)

# This script runs on the head's node, where Ray writes its address once it is up.
until [ -s "$folder/ray_current_cluster" ]; do
  check_ray
  [ "$SECONDS" -lt "$deadline" ] || fail "Ray's head did not start within $timeout s."
  sleep 1
done
RAY_ADDRESS=$(<"$folder/ray_current_cluster")
export RAY_ADDRESS

if [ "$nodes" -gt 1 ]; then
  # shellcheck disable=SC2016 # Each node's own shell expands these.
  "${step[@]}" --nodes=$((nodes - 1)) --ntasks=$((nodes - 1)) --exclude="$head" \
    bash -c 'mkdir -m 700 "$0" && exec "$@"' "$folder" "${ray_start[@]}" --address="$RAY_ADDRESS" &
  ray_steps+=($!)
fi

run_on_ray "$python" -c '
import sys, time
import ray

wanted, deadline = int(sys.argv[1]), time.monotonic() + int(sys.argv[2])
ray.init(logging_level="error")
while (joined := sum(node["Alive"] for node in ray.nodes())) < wanted:
    if time.monotonic() > deadline:
        sys.exit(f"Error: Only {joined} of {wanted} nodes joined Ray in time. See LOCKSTEP_START_TIMEOUT.")
    time.sleep(1)
' "$nodes" $((deadline - SECONDS))

# Workers get the real HOME back, for the model cache. The caller's overrides come last, and so win.
overrides=("++ray_kwargs.ray_init.runtime_env.env_vars.HOME='$HOME'" trainer.nnodes="$nodes")
[ "$gpus" = 0 ] || overrides+=(trainer.n_gpus_per_node="$gpus")
run_on_ray "$python" -m trainer.main_ppo_sync "${overrides[@]}" "$@"
