# The daemon and the command line. From the root of a clone:
#   docker build --file deploy/Dockerfile --tag localhost/tensorlease .

FROM debian:12-slim AS build
WORKDIR /source
COPY . .
RUN ./dev package /package

FROM debian:12-slim
# The package needs some sysusers program. Naming this one keeps systemd out of the image.
RUN --mount=from=build,source=/package,target=/package \
    apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates systemd-standalone-sysusers /package/*.deb \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 /run/tensorlease
COPY deploy/tensorlease.yaml /etc/tensorlease/tensorlease.yaml

# Clients need this group. Kubernetes wants a number, to be sure that it is not root.
USER 10001:10001
# Ready includes Triton, which may take minutes to load its models.
HEALTHCHECK --interval=10s --timeout=6s --start-period=10m CMD ["tensorlease", "health", "--ready"]
ENTRYPOINT ["tensorlease"]
CMD ["serve", "--config", "/etc/tensorlease/tensorlease.yaml"]
