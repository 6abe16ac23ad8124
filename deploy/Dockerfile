# ./dev package && docker build -f deploy/Dockerfile -t ckptd dist
ARG BASE=debian:12-slim
FROM ${BASE}

COPY ckptd_*.deb /tmp/
# A fixed id, so that data directories can be given to it beforehand.
RUN groupadd --gid 7470 ckptd \
 && useradd --uid 7470 --gid 7470 --home-dir /var/lib/ckptd --shell /usr/sbin/nologin ckptd \
 && apt-get update \
 && apt-get install -y --no-install-recommends /tmp/ckptd_*.deb ca-certificates rclone \
 && install -d -o ckptd -g ckptd -m 700 /var/lib/ckptd-state \
 && rm -rf /tmp/ckptd_*.deb /var/lib/apt/lists/*

# Where ckptd remembers which disks held its store. It must outlast the container.
ENV STATE_DIRECTORY=/var/lib/ckptd-state
VOLUME /var/lib/ckptd-state

USER 7470:7470
EXPOSE 7470 7471
ENTRYPOINT ["/usr/bin/ckptd"]
CMD ["--help"]
