#!/bin/sh
# Shows that the simulation can see. It runs the regression seeds against the
# release that had their faults, and succeeds only if each of them fails there.
# With arguments, it passes those to `go test` instead, as in:
#
#   DLOCK_SIM_SEEDS=1-10000 scripts/simulate-release.sh -run TestSimulation
set -eu
release=1b4d087 # the one with the faults, whatever has been released since
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 1' HUP INT TERM

# The library is the release's. The workload, which only calls it, is today's.
git archive -o "$work/release.tar" "$release"
mkdir "$work/dlock"
tar -xf "$work/release.tar" -C "$work/dlock"
rm -r "$work/dlock/integration" "$work/dlock/internal/workload" "$work/dlock/internal/faultnet"
cp -R internal/workload internal/faultnet internal/outage "$work/dlock/internal"
# The release has no records, watches or labels, and the workload must still compile.
cat >"$work/dlock/later.go" <<'GO'
package dlock

import (
	"context"
	"errors"
	"iter"
	"time"
)

type Record struct {
	Value []byte
	Token int64
}

var ErrNoRecord = errors.New("no record")

func (*Lease) Put(context.Context, []byte, time.Duration) error { return errors.ErrUnsupported }
func (*Client) Get(context.Context, string) (Record, error)     { return Record{}, errors.ErrUnsupported }
func Label(string) LockOption                                   { return func(*lock) error { return nil } }

func (*Client) Watch(context.Context, string) iter.Seq2[[]Entry, error] {
	return func(yield func([]Entry, error) bool) { yield(nil, errors.ErrUnsupported) }
}
GO
cp integration/go.mod integration/go.sum "$work"
go mod edit -replace "$(go list -m)=$work/dlock" "$work/go.mod"

[ $# -gt 0 ] || set -- -run '^TestRegressionSeeds$' -args -released
go -C integration test -modfile "$work/go.mod" -mod=mod -vet=off -count=1 -v ./simulation "$@"
