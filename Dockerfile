FROM python:3.15-slim AS build
WORKDIR /source
RUN python -m venv /opt/picket
COPY pyproject.toml constraints.txt README.md ./
COPY picket picket
COPY app app
COPY training training
COPY migrations migrations
RUN /opt/picket/bin/pip install --no-cache-dir --constraint constraints.txt ".[postgres,dask]"

FROM python:3.15-slim
RUN useradd --uid 10001 --create-home picket && install -d -o picket -m 700 /data
COPY --from=build /opt/picket /opt/picket
# The installed code is read-only, so compiled kernels are cached on the volume.
ENV PATH=/opt/picket/bin:$PATH \
    PICKET_DATABASE_URL=sqlite:////data/registry.db \
    PICKET_HASH_KEY_DIRECTORY=/data/keys \
    NUMBA_CACHE_DIR=/data/kernels
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
# The empty ProxyHandler keeps http_proxy from redirecting the check.
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "from urllib.request import ProxyHandler, build_opener; build_opener(ProxyHandler({})).open('http://127.0.0.1:8000/health/ready', timeout=4)"]
ENTRYPOINT ["picket"]
CMD ["serve", "--host", "0.0.0.0"]
