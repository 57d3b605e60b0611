#!/usr/bin/env bash
# Runs the tests of etcd and OpenTelemetry on the client versions of the root go.mod.
# The other integration tests use the same versions as that already.
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

oldest() { go list -m -f '{{.Version}}' "$1"; }

# check PACKAGE TESTS MODULE@VERSION... tests a package of integration/ with those versions.
check() {
	local package=$1 tests=$2
	cp integration/go.mod integration/go.sum "$work"
	for pin in "${@:3}"; do go mod edit -replace "${pin%@*}=$pin" "$work/go.mod"; done
	DLOCK_TESTBED_REQUIRED=1 go -C integration test -mod=mod -modfile "$work/go.mod" -race -vet=off -parallel 4 -timeout 20m -run "$tests" "$package"
}

check ./otel . go.opentelemetry.io/otel{,/metric,/trace,/sdk,/sdk/metric}@"$(oldest go.opentelemetry.io/otel)" \
	go.opentelemetry.io/auto/sdk@"$(oldest go.opentelemetry.io/auto/sdk)"
check . "${1:-^TestEtcd}" go.etcd.io/etcd/{api,client,client/pkg}/v3@"$(oldest go.etcd.io/etcd/client/v3)" \
	google.golang.org/grpc@"$(oldest google.golang.org/grpc)"
