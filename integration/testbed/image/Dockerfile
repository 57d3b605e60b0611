# Every server that dlock is tested on, from Debian's packages.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS debian
ARG EXTRA=""
# Java's packages fail to install unless the manual's folder exists.
RUN mkdir -p /usr/share/man/man1 /data \
 && apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      -o Dpkg::Options::=--force-unsafe-io -o Dpkg::Use-Pty=0 \
      redis-server etcd-server etcd-client \
      libzookeeper-java libcurator-recipes-java default-jre-headless \
      nftables libfaketime ${EXTRA} \
 && apt-get clean && rm -rf /var/lib/apt/lists/*

# The testbed compiles ./etcd on the host, while the stage above is built.
FROM debian AS testbed
COPY etcd-current /usr/local/bin/
