# The server, gemmctl and the BLAS library, with cuBLAS. The NVIDIA driver comes from the host.
#
#   docker build -t gemmd .
#   docker run --gpus=1 --read-only -p 127.0.0.1:50051:50051 gemmd --allow_unauthenticated

# A Debian or an Ubuntu. The compiler and CUDA come from environment.yml.
ARG BUILD_IMAGE=debian:12-slim
# Anything with glibc 2.28 or later, and with bash for the health check.
ARG RUNTIME_IMAGE=debian:12-slim

FROM ${BUILD_IMAGE} AS build
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        ca-certificates curl make
WORKDIR /src
COPY . .
# The toolchain and the compiler cache outlast the build, so that the next one is quick.
ARG CACHE=/var/cache/gemmd
ARG MAKE_ARGS=
RUN --mount=type=cache,target=/var/cache/gemmd \
    make runtime CACHE="${CACHE}" CMAKE_ARGS="-C deploy/release.cmake" ${MAKE_ARGS}

FROM ${RUNTIME_IMAGE}
LABEL org.opencontainers.image.title="gemmd" \
      org.opencontainers.image.description="Lends a GPU to other programs over gRPC"
COPY --from=build /src/build/package/runtime /opt/gemmd
COPY deploy/gemmd-healthcheck /opt/gemmd/bin/

# NVIDIA's container runtime reads the NVIDIA_ variables. NVIDIA_VISIBLE_DEVICES is left unset, so
# that a container sees only the GPU that it was given. Some clusters mount the driver in
# /usr/local/nvidia instead. GPUs newer than Blackwell compile their code at start, into the cache.
ENV PATH=/opt/gemmd/bin:/usr/local/bin:/usr/bin:/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NVIDIA_REQUIRE_CUDA="cuda>=13.0" \
    CUDA_CACHE_PATH=/tmp/cuda-cache

USER 65532:65532
EXPOSE 50051 9464
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["gemmd-healthcheck"]
# The container's arguments follow these, and the last of a flag wins.
ENTRYPOINT ["gemmd", "--listen=0.0.0.0:50051", "--metrics_listen=0.0.0.0:9464", "--backend=cuda"]
