# From the repository's root:
#   docker build -f deploy/Dockerfile --build-arg EXTRA=cuda -t mmprompt .
# JAX's wheels bring CUDA or libtpu with them, so the host supplies only its driver.
FROM python:3.12-slim

# cuda, cuda12 or tpu; empty for CPU only.
ARG EXTRA=cuda
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1

# The dependencies come first, so that an edit of the code reuses their layer.
WORKDIR /src
COPY pyproject.toml requirements.txt ./
RUN pip install uv \
    && uv pip install --system --no-cache -r pyproject.toml -c requirements.txt \
        ${EXTRA:+--extra "$EXTRA"}
COPY . .
RUN uv pip install --system --no-cache --no-deps .

# Any user id can write here, so `docker run --user` leaves files that belong to the caller.
RUN install -d -m 1777 /work /cache
ENV HOME=/cache USER=mmprompt
USER 1000
WORKDIR /work
ENTRYPOINT ["mmprompt"]
CMD ["--help"]
