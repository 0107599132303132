# From the repository's root:
#   docker build --file deploy/Dockerfile --target server --tag stagewatch-server .
#   docker build --file deploy/Dockerfile --target worker --tag stagewatch-worker .

FROM python:3.11-slim-bookworm AS base
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/stagewatch stagewatch
RUN python3 -m venv /opt/stagewatch
COPY constraints.txt /src/constraints.txt
ENV PATH=/opt/stagewatch/bin:$PATH STAGEWATCH_HOME=/var/lib/stagewatch PYTHONUNBUFFERED=1
WORKDIR /var/lib/stagewatch
ENTRYPOINT ["stagewatch"]

FROM base AS wheel
COPY pyproject.toml README.md /src/
COPY stagewatch /src/stagewatch
COPY service /src/service
COPY worker /src/worker
COPY migrations /src/migrations
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /src

FROM base AS server
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir --constraint /src/constraints.txt "$(ls /wheels/*.whl)[postgres]"
USER 10001:10001
EXPOSE 8470
CMD ["server", "--host", "0.0.0.0", "--port", "8470"]

# Torch's wheel brings CUDA and NCCL; the NVIDIA container runtime adds the host's driver.
FROM base AS worker
# The compiler is for `model.compile`, and the verbs libraries let NCCL use InfiniBand.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir --constraint /src/constraints.txt "$(ls /wheels/*.whl)[train]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Where GKE's device plugin mounts the driver. A worker that did not find it would offer CPU slots.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
CMD ["worker"]
