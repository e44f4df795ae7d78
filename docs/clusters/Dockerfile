# UNTESTED: this image has not been built. From the root of the checkout:
#
#     docker build --file docs/clusters/Dockerfile --tag hetmm .
#     docker run --rm --gpus all --shm-size 1g --user "$(id -u):$(id -g)" --volume "$PWD:/data" \
#         hetmm mpiexec -n 2 --bind-to none hetmm multiply --mpi A.npy B.npy -o C.npy
#     apptainer build hetmm.sif docker-daemon://hetmm:latest

FROM python:3.12-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends openmpi-bin openssh-client \
    && rm -rf /var/lib/apt/lists/*

# NVIDIA's container runtime mounts its OpenCL driver, but does not register it.
RUN mkdir -p /etc/OpenCL/vendors && echo libnvidia-opencl.so.1 > /etc/OpenCL/vendors/nvidia.icd
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

COPY setup.cfg pyproject.toml README.md /src/
COPY hetmm /src/hetmm
COPY opencl_kernels /src/opencl_kernels
COPY device_profiles /src/device_profiles
RUN pip install --no-cache-dir '/src[mpi,dask]'

USER nobody
WORKDIR /data
CMD ["hetmm", "probe"]
