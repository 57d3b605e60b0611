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

# A 32-bit Redis, whose Lua has narrower integers. Its package cannot be installed beside the other.
RUN if [ "$(dpkg --print-architecture)" = amd64 ] && grep -q bookworm /etc/os-release; then \
      dpkg --add-architecture i386 && apt-get update && cd /tmp \
      && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
           -o Dpkg::Options::=--force-unsafe-io -o Dpkg::Use-Pty=0 \
           libatomic1:i386 libjemalloc2:i386 liblzf1:i386 libssl3:i386 libsystemd0:i386 \
      && apt-get download redis-tools:i386 && dpkg-deb -x redis-tools_*.deb redis \
      && mv redis/usr/bin/redis-check-rdb /usr/local/bin/redis-server-32bit \
      && apt-get clean && rm -rf /var/lib/apt/lists/* /tmp/redis*; \
    fi

# The testbed compiles ./etcd on the host, while the stage above is built.
FROM debian AS testbed
COPY etcd-current /usr/local/bin/
