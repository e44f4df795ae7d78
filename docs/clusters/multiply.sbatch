#!/usr/bin/env bash
# UNTESTED: this has not been run under SLURM. Adapt the counts and the module to your site.
#
#     sbatch multiply.sbatch A.npy B.npy C.npy
#
#SBATCH --job-name=hetmm
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=00:30:00
set -euo pipefail

module load openmpi
source "$HOME/hetmm-venv/bin/activate"  # made with: pip install '.[mpi]'

# Packing for a GPU takes many cores, so the rank must not be bound to one.
srun --mpi=pmix --cpu-bind=none --kill-on-bad-exit hetmm multiply --mpi "$1" "$2" -o "$3"

# Or from the image of the Dockerfile beside this script:
#     srun --mpi=pmix --cpu-bind=none --kill-on-bad-exit \
#         apptainer exec --nv hetmm.sif hetmm multiply --mpi "$1" "$2" -o "$3"
