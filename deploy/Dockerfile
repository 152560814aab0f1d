# From the root of the checkout: docker build -f deploy/Dockerfile -t tierstore .
# For the HBM tier, add: --build-arg TORCH=torch --build-arg EXTRAS=valkey,cuda13
ARG BASE=python:3.11-slim-bookworm

FROM $BASE AS build
# The daemon never imports torch, so the small build will do.
ARG TORCH="torch --index-url https://download.pytorch.org/whl/cpu"
ARG EXTRAS=valkey
RUN python3 -m venv /opt/tierstore && /opt/tierstore/bin/pip install --no-cache-dir $TORCH
COPY setup.py pyproject.toml README.md LICENSE /source/
COPY kernels /source/kernels
COPY tierstore /source/tierstore
RUN /opt/tierstore/bin/pip install --no-cache-dir "/source[$EXTRAS]"

FROM $BASE
COPY --from=build /opt/tierstore /opt/tierstore
RUN useradd --uid 7311 --no-create-home tierstore \
    && install -d -o tierstore -m 0711 /run/tierstore \
    && install -d -o tierstore -m 0700 /var/cache/tierstore /var/cache/tierstore-compiled
# With these, the defaults are /run/tierstore/sock and /var/cache/tierstore.
ENV PATH=/opt/tierstore/bin:$PATH XDG_RUNTIME_DIR=/run XDG_CACHE_HOME=/var/cache \
    NUMBA_CACHE_DIR=/var/cache/tierstore-compiled CUPY_CACHE_DIR=/var/cache/tierstore-compiled
USER 7311
VOLUME ["/run/tierstore", "/var/cache/tierstore", "/var/cache/tierstore-compiled"]
HEALTHCHECK --start-period=5m CMD ["tierstore", "stats", "--json"]
ENTRYPOINT ["tierstore"]
CMD ["serve"]
