#!/usr/bin/env bash
# One worker per node, each on all its GPUs. From the checkout, once .venv has the gpu extra:
#
#   sbatch --nodes=4 --gpus-per-node=4 --time=24:00:00 launch/slurm.sh --config=... --workdir=...
#
# Five minutes before the time limit, the run saves and the job requeues itself.
#
#SBATCH --job-name=plml_tf
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# The signal decides whether to requeue. The exit status cannot: a worker may end by SIGKILL.
near_time_limit=false
trap 'near_time_limit=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# A site's KillOnBadExit would end the other workers as soon as the first has stopped.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 "${PYTHON:-.venv/bin/python}" \
  -m plml_tf.main --config.distribute=multi_worker --config.worker_timeout=600 "$@" &
step=$!
wait "$step"
status=$?
if $near_time_limit; then
  # The signal has interrupted the first wait.
  wait "$step"
  status=$?
  ((status == 0)) || scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
