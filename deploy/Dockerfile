# The daemon and the command line. Put a release's tarball in build/dist, or make one with
# `./dev dist`. Then, from the root of a clone:
#   docker build --file deploy/Dockerfile --tag localhost/tensorlease .

FROM debian:13-slim AS parts
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates
COPY build/dist /dist
WORKDIR /release
RUN set -- /dist/tensorlease-*-linux-"$(uname -m)".tar.gz \
    && if [ $# != 1 ] || [ ! -f "$1" ]; then \
        echo "build/dist must hold exactly one tarball for $(uname -m): run ./dev dist"; exit 1; \
    fi \
    && tar --extract --file "$1" --strip-components=1 --no-same-owner

FROM debian:13-slim
RUN install -d -o 10001 -g 10001 /run/tensorlease
COPY --from=parts /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=parts /release/bin/tensorlease /usr/bin/
COPY --from=parts /release/share/doc/tensorlease/NOTICES /usr/share/doc/tensorlease/
COPY deploy/tensorlease.yaml /etc/tensorlease/tensorlease.yaml

# Clients need this group. Kubernetes wants a number, to be sure that it is not root.
USER 10001:10001
# Ready includes Triton, which may take minutes to load its models.
HEALTHCHECK --interval=10s --timeout=6s --start-period=10m CMD ["tensorlease", "health", "--ready"]
ENTRYPOINT ["tensorlease"]
CMD ["serve", "--config", "/etc/tensorlease/tensorlease.yaml"]
