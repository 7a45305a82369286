# docker build -t ssdserve .
# docker run --gpus all -p 50051:50051 -e SSDSERVE_TOKEN -v ssdserve:/var/cache/ssdserve ssdserve
#
# The CUDA libraries come from NVIDIA's wheels, so the base image needs none.

FROM python:3.12-slim-bookworm AS build
WORKDIR /src
COPY . .
RUN python -m venv /opt/ssdserve \
    && /opt/ssdserve/bin/pip install --no-cache-dir ".[cuda,traces]"

FROM python:3.12-slim-bookworm
COPY --from=build /opt/ssdserve /opt/ssdserve
RUN useradd --uid 10001 --user-group --home-dir /var/cache/ssdserve --no-create-home ssdserve \
    && install -d -o 10001 -g 10001 /var/cache/ssdserve
USER 10001:10001
WORKDIR /var/cache/ssdserve

# Downloaded models and compiled kernels share one folder, for a volume to keep.
ENV PATH=/opt/ssdserve/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    SSDSERVE_CACHE_DIR=/var/cache/ssdserve \
    CUPY_CACHE_DIR=/var/cache/ssdserve/kernels \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
# `--use-gpu yes --host 0.0.0.0`, as variables so that they outlast a change of command.
# Beyond loopback the server needs a token, a client CA or SSDSERVE_ALLOW_ANONYMOUS=1.
ENV SSDSERVE_USE_GPU=yes \
    SSDSERVE_HOST=0.0.0.0

EXPOSE 50051
HEALTHCHECK --interval=10s --timeout=5s --start-period=300s CMD ["ssdserve", "health"]
ENTRYPOINT ["ssdserve"]
CMD ["serve"]
