# From the repository's root: docker build -f docker/Dockerfile -t duoscore .
# nvcc must be of the CUDA version that torch's wheel was built with.
ARG CUDA=13.0.2
# Any pair of Debian or Ubuntu images with the same Python, 3.11 or later.
ARG BUILD_IMAGE=docker.io/nvidia/cuda:${CUDA}-devel-ubuntu24.04
ARG RUNTIME_IMAGE=docker.io/nvidia/cuda:${CUDA}-base-ubuntu24.04

FROM ${BUILD_IMAGE} AS build
# Ubuntu's archive keeps only the latest version of a package, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
WORKDIR /src
COPY constraints.txt ./
# causal-conv1d compiles for a long time, so it comes before the source, which changes more often.
ARG MAX_JOBS=4
RUN pip install --no-cache-dir --constraint constraints.txt torch==2.13.0 numpy ninja packaging setuptools wheel \
    && CAUSAL_CONV1D_FORCE_BUILD=TRUE pip install --no-cache-dir --no-build-isolation causal-conv1d==1.7.0
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt ".[int8]"

# torch's wheels bring the CUDA libraries. Triton compiles its launchers with gcc against Python's headers.
FROM ${RUNTIME_IMAGE}
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --home-dir /cache duoscore
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH \
    DUO_ISOLATED=1 \
    HF_HUB_CACHE=/models \
    TRITON_CACHE_DIR=/cache/triton
USER 10001
WORKDIR /cache
EXPOSE 8000
ENTRYPOINT ["duoscore"]
CMD ["worker"]
