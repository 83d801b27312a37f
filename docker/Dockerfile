# syntax=docker/dockerfile:1
# From the repository's root, with no GPU:
#   docker build -f docker/Dockerfile --build-arg ARCHS="8.0;9.0" -t archfit-ops .
#   docker build -f docker/Dockerfile --build-arg LOCK=archfit.lock -t archfit-ops .
ARG PYTHON_IMAGE=python:3.12-slim-bookworm

FROM ${PYTHON_IMAGE} AS base
ARG TORCH=torch==2.14.1
# Without NumPy, torch warns at every import.
RUN --mount=type=cache,target=/root/.cache/pip python -m pip install "$TORCH" numpy

FROM base AS build
# g++ is the only compiler to install: pip fetches NVIDIA's for this torch.
RUN apt-get update && apt-get install -y --no-install-recommends g++
# An empty value counts as unset; with neither ARCHS nor LOCK, the fallback list is built.
ARG ARCHS=""
ARG LOCK=""
ARG OPS=""
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/root/.cache/pip --mount=type=cache,target=/root/.cache/archfit \
    python -m pip wheel -v --no-deps --wheel-dir /wheels . \
    -C archs="$ARCHS" -C lock="$LOCK" -C ops="$OPS"

FROM base
# A mount would keep the old wheel, because buildah's layer cache misses changes in mounts.
COPY --from=build /wheels /wheels
RUN python -m pip install --no-index /wheels/*.whl && python -m archfit_ops
CMD ["python", "-m", "archfit_ops"]
