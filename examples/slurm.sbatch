#!/bin/bash
# Trains one job over as many allocations as it needs: sbatch examples/slurm.sbatch job.yaml
# For several machines: sbatch --nodes=4 examples/slurm.sbatch job.yaml
#SBATCH --job-name=everstep
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# On scancel or preemption, the script must outlive Everstep's save: Slurm kills what is left when it ends.
trap : TERM

if [ "${SLURM_JOB_NUM_NODES:-1}" -gt 1 ]; then
  RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))') || exit
  export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
  export RAY_memory_monitor_refresh_ms=0 RAY_worker_niceness=0
  # Without this file, a Ray head asks cloud metadata addresses where it runs.
  [ -e ~/ray_bootstrap_config.yaml ] || printf 'provider:\n  type: local\n' > ~/ray_bootstrap_config.yaml
  head="$SLURMD_NODENAME:6379"
  # Only small messages pass through the object store. Port 0 lets the head share its machine with a worker.
  node=(ray start --block --object-store-memory=104857600 --min-worker-port=0 --max-worker-port=0)
  trap 'kill $(jobs -p) 2>/dev/null' EXIT

  "${node[@]}" --head --port=6379 --num-cpus=0 --num-gpus=0 --include-dashboard=false &
  # A machine that fails costs only its own worker.
  srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --no-kill --kill-on-bad-exit=0 --wait=0 \
    "${node[@]}" --address="$head" &
  # Or the job would begin on the first machines alone.
  timeout 600 python - "$head" "$SLURM_JOB_NUM_NODES" <<'END' || { echo "Not all machines joined Ray." >&2; exit 1; }
import sys, time, ray
while not ray.is_initialized():
    try:
        ray.init(sys.argv[1], log_to_driver=False)
    except ConnectionError:
        time.sleep(1)
while sum(node["Alive"] for node in ray.nodes()) <= int(sys.argv[2]):
    time.sleep(1)
END
  set -- "$@" --ray-address "$head"
fi

time_left=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%L) || exit
everstep run "$@" --time-limit "$time_left"
status=$?

if [ "$status" -eq 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
