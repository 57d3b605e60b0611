# Tests spend their time waiting on leases, and fail when starved of CPU, so the
# packages run one after another. Tests that are marked parallel mostly wait for
# elections. Vetting is for `make lint`.
GO_TEST := DLOCK_TESTBED_REQUIRED=1 go test -race -vet=off -p 1 -parallel 4 -timeout 20m
PREPARE := go -C integration run -race ./cmd/prepare
MODULES := $(patsubst %/go.mod,%,$(wildcard ./go.mod integration/go.mod bench/go.mod examples/*/go.mod))
APT     := $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive apt-get -qy
LINT    := $(CURDIR)/bin/golangci-lint

.PHONY: test lint prepare postgres test-versions soak lab bench portable

test: prepare postgres
	set -e; for module in $(MODULES); do (cd $$module && $(GO_TEST) ./...); done

# With -race, the linters and the tests share what has been compiled.
lint: $(LINT)
	set -e; export GOFLAGS="$$(go env GOFLAGS) -race"; for module in $(MODULES); do (cd $$module && go vet ./... && $(LINT) run ./...); done
	cd integration/testbed/image/etcd && export CGO_ENABLED=0 && go vet . && $(LINT) run .

$(LINT):
	GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0

prepare:
	$(PREPARE)

# The example backend is tested on a real PostgreSQL.
postgres:
	ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || { $(APT) update && $(APT) install --no-install-recommends postgresql; }

test-versions: prepare
	cd integration && $(GO_TEST) .
	export DLOCK_TESTBED_REDIS=8.0 DLOCK_TESTBED_ETCD=3.5 DLOCK_TESTBED_ZOOKEEPER=3.9; $(PREPARE) && cd integration && $(GO_TEST) .
	export DLOCK_TESTBED_REDIS=valkey-8.1 DLOCK_TESTBED_ETCD=3.4; $(PREPARE) && cd integration && $(GO_TEST) . -skip ZooKeeper

soak: prepare
	cd integration && DLOCK_SOAK=10m $(GO_TEST) -v -run '^TestSoak$$' .

lab: prepare
	go -C integration run ./cmd/dlock-lab

bench: prepare
	cd bench && go run . -json results.json -docs ../docs/performance.md

# The library and the command build for other systems, and install from outside the checkout.
# The foreign builds are never run, so they skip the optimizer.
portable:
	for os in darwin windows; do GOOS=$$os go build -gcflags='all=-N -l -dwarf=false' . ./backend/... ./conformance ./dlockotel ./cmd/dlock || exit; done
	scripts/check-install.sh
