"""The variables are as Slurm 22.05, Open MPI 4.1 and MPICH 4.0 set them."""

import pytest

from simdist import ScenarioError

pytest.importorskip("torch")

from simdist_calibration.device import gpu_index
from simdist_calibration.launchers import placement
from tests.calibration.simulated_cuda import SimulatedGpu

BATCH = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=16 SLURM_TASKS_PER_NODE=8(x2)"
SRUN = f"{BATCH} SLURM_PROCID=11 SLURM_LOCALID=3 SLURM_STEP_NUM_TASKS=16 SLURM_STEP_TASKS_PER_NODE=8(x2)"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1"


def set_variables(monkeypatch, listed):
    for assignment in listed.split():
        monkeypatch.setenv(*assignment.split("="))


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (BATCH, (0, 1, 0, 1)),
        (SRUN, (11, 16, 3, 8)),
        (f"{SRUN} PMI_RANK=11 PMI_SIZE=16", (11, 16, 3, 8)),
        (f"{SRUN} RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", (5, 8, 1, 4)),
        (f"{SRUN} {OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4", (5, 8, 1, 4)),
        (f"{BATCH} PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4", (5, 8, 1, 4)),
    ],
)
def test_the_innermost_launcher_places_a_rank_and_picks_its_gpu(monkeypatch, variables, place):
    SimulatedGpu().install(monkeypatch, gpus=8)
    set_variables(monkeypatch, variables)
    assert (placement(), gpu_index("cuda")) == (place, place[2])


def test_a_task_that_was_given_one_gpu_takes_it(monkeypatch):
    SimulatedGpu().install(monkeypatch)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    set_variables(monkeypatch, SRUN)
    with pytest.raises(ScenarioError, match="no cuda:3"):
        gpu_index("cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert gpu_index("cuda") == 0


@pytest.mark.parametrize(
    "variables", ["RANK=x WORLD_SIZE=2", "RANK=2 WORLD_SIZE=2", "RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=0"]
)
def test_a_place_that_cannot_be_is_refused(monkeypatch, variables):
    set_variables(monkeypatch, variables)
    with pytest.raises(ScenarioError, match="RANK"):
        placement()
