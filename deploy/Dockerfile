# From the repository's root:
#   docker build -f deploy/Dockerfile --build-arg EXTRA=cuda -t mmprompt .
#   docker build -f deploy/Dockerfile --target serve --build-context export=EXPORT -t mmprompt-serve .
# JAX's wheels bring CUDA or libtpu with them, so the host supplies only its driver.

# `--build-context export=EXPORT` puts the export's folder in the place of this empty stage.
FROM scratch AS export

# Serves the export that is mounted at /model, with none of the packages for training.
FROM python:3.12-slim AS serve

# cuda13, cuda12 or tpu; empty for CPU only, and for an ONNX export.
ARG JAX=
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
WORKDIR /src
# An export pins its runtime. Our list adds what an older export for JAX does not name.
COPY --from=export requirements.txt export-requirements.txt
COPY mmprompt_jax/exporting/packages.txt ./
RUN if grep -q ^onnxruntime export-requirements.txt; \
    then pip install -r export-requirements.txt; \
    else pip install -r export-requirements.txt -r packages.txt ${JAX:+"jax[$JAX]"}; fi
COPY . .
RUN pip install --no-deps . && install -d -m 1777 /cache
ENV HOME=/cache
USER 1000
WORKDIR /model
EXPOSE 8000
HEALTHCHECK --start-period=10m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
# Within a container, loopback cannot be published. `--publish` decides who reaches it.
ENTRYPOINT ["mmprompt", "serve", "--workdir=/model", "--host=0.0.0.0"]

# The whole package. As the last stage, it is the one that is built by default.
FROM python:3.12-slim AS train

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
