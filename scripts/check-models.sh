#!/usr/bin/env bash
# Checks the given Spin models, or all of them. A model must hold as it stands, and
# fail an assertion without any one of the rules that its header lists.
set -euo pipefail

[[ $# -gt 0 ]] || set -- "$(dirname "$0")"/../model/*.pml
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# search prints the verifier's report on a model, built with the given options.
search() {
	cp "$1" "$work/model.pml"
	(cd "$work" && spin "${@:2}" -a model.pml >/dev/null && cc -O1 -w -DSAFETY -DMEMLIM=8192 -o pan pan.c && ./pan -E -n -m10000000 -w26)
}

status=0
for model; do
	report=$(search "$model")
	if grep -q 'errors: 0' <<<"$report" && ! grep -qiE 'not completed|depth too small|out of memory' <<<"$report"; then
		echo "ok    ${model##*/}: holds in$(grep -o ' [0-9.e+]* states' <<<"$report" | head -n 1)"
	else
		printf 'FAIL  %s\n%s\n' "${model##*/}" "$report"
		status=1
	fi
	rules=$(grep -oP '^ \* \KWITHOUT_\w+' "$model")
	for rule in $rules; do
		report=$(search "$model" "-D$rule")
		if found=$(grep -m 1 -o 'assertion violated.*' <<<"$report"); then
			echo "ok    ${model##*/} $rule: $found"
		else
			echo "FAIL  ${model##*/} $rule: no counterexample"
			status=1
		fi
	done
done
exit $status
