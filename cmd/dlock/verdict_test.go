package main

import (
	"strings"
	"testing"

	"github.com/dlock/dlock/conformance"
)

func TestVerdictIsByRule(t *testing.T) {
	v := &verdict{Backend: "redis://host:6379", TTL: 2000}
	for _, r := range []conformance.Result{
		{Name: "Multi/Order"},
		{Name: "Rule05_ToldFirst/Frozen", Failures: []string{"the server said:\n\t\x1b[2J"}},
		{Name: "Servers/Rule12_Wipe", Skipped: "the harness has no Wipe hook"},
		{Name: "Rule05_ToldFirst/CutOff"},
		{Name: "Rule01_Exclusion/Conflicts"},
	} {
		v.add(r)
	}
	var out strings.Builder
	must(t, v.print(&out))
	const want = `Backend       redis://host:6379
Guarantees    none
Shortest TTL  2s

Skipped, since it would disturb the servers:
  Servers/Rule12_Wipe

FAIL Rule05_ToldFirst/Frozen
  the server said:
    \u001b[2J

To see the calls that led to a failure, use --json. To run one case again, use --only.

RULE              RESULT  PASSED  FAILED  SKIPPED
Rule01_Exclusion  pass    1       0       0
Rule05_ToldFirst  FAIL    1       1       0
Multi             pass    1       0       0
Servers           skip    0       0       1
Total             FAIL    3       1       1
`
	if out.String() != want || exitCode(v.failure()) != exitDanger {
		t.Errorf("got %v, and\n%s", v.failure(), &out)
	}
}
