#!/usr/bin/env bash
# Fails if a public package of the last release has changed incompatibly, or is
# gone. It first shows, on breaks that it plants, that it can fail.
set -euo pipefail
cd "$(dirname "$0")/.."

version=v0.0.0-20261211212107-2c960c75c82f
tools=$PWD/bin/apidiff-$version
released=$(scripts/released.sh)
module=$(go list -m)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

fail() {
	echo "check-api: $*" >&2
	exit 1
}

[[ -x $tools/apidiff ]] || GOBIN=$tools go install "golang.org/x/exp/cmd/apidiff@$version"

# With -race, loading a package shares what the tests and the linters have compiled.
GOFLAGS="$(go env GOFLAGS) -race"
export GOFLAGS GOWORK=off

# compare DIR PACKAGE prints what DIR breaks, and fails if that is anything.
# apidiff itself fails only on a package that it cannot load.
compare() {
	local found
	if ! found=$(cd "$1" && "$tools/apidiff" -incompatible "$work/${2//\//_}" "$2" 2>&1) || [[ -n $found ]]; then
		printf '%s:\n%s\n' "$2" "$found"
		return 1
	fi
}

packages=$(go -C "$released" list -f '{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}' ./... | grep -Ev '/internal(/|$)')
for package in $packages; do
	(cd "$released" && "$tools/apidiff" -w "$work/${package//\//_}" "$package")
done

# refuses PACKAGE TEXT wants the planted copy to fail, for the reason in TEXT.
refuses() {
	local found
	if found=$(compare "$work/planted" "$1") || [[ $found != *"$2"* ]]; then
		fail "a break that was planted in $1 went unnoticed: $found"
	fi
}

cp -R "$released" "$work/planted"
printf 'package backend\n\nfunc Planted() {}\n' >"$work/planted/backend/planted.go"
compare "$work/planted" "$module/backend" || fail "a new function was taken for a break"
for file in "$work"/planted/backend/*.go; do
	sed 's/^type Backend interface {/& Planted()/' "$file" >"$work/edited"
	mv "$work/edited" "$file"
done
refuses "$module/backend" "Backend.Planted: added"
rm -r "$work/planted/dlockotel"
refuses "$module/dlockotel" dlockotel

broken=0
for package in $packages; do
	compare . "$package" || broken=1
done
((broken == 0)) || fail "the changes above break programs that use the last release"
echo "check-api: $(wc -w <<<"$packages") packages are compatible with the last release, and the planted breaks were caught"
