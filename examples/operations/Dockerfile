# From the top of the repository: docker build -f examples/operations/Dockerfile -t genswap .
FROM python:3.12-slim
COPY . /src
RUN pip install --no-cache-dir "/src[metrics,uv]" \
    && cp -r /src/examples/plugins /plugins \
    && rm -rf /src \
    && useradd --uid 10001 --create-home genswap \
    && install -d -o genswap -m 0700 /state
USER 10001
WORKDIR /state
ENV GENSWAP_STATE=/state
EXPOSE 9090
# It needs no init: as the first process it reaps orphans, and SIGTERM drains it.
CMD ["genswap", "run", "/plugins", "--http", "0.0.0.0:9090"]
