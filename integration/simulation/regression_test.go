package simulation

import (
	"flag"
	"testing"

	"github.com/dlock/dlock/internal/workload"
)

var released = flag.Bool("released", false, "expect the regression seeds to fail; for scripts/simulate-release.sh")

// RedLock broke each of these promises at 1b4d087, and random seeds found it out.
var regressions = []struct {
	promise string
	seed    uint64
	kind    workload.Kind
}{
	{"ManyFreeNamesAreGrantedFromAfar", 324, Burst},
	{"TwoSlowRoundsFitInTheLease", 4316, workload.Stalled},
	{"MissedReleasesDoNotBlockAFreeLock", 94, workload.Stalled},
	{"MissedReleasesAreMadeUp", 62, Residue},
	{"GrantsResumeAfterSilence", 56198, workload.Stalled},
	{"WaiterWithNoMajorityGivesItsNodesBack", 334, workload.Stalled},
	{"UnusedGrantDoesNotKeepItsToken", 3834, workload.TokenOrder},
}

func TestRegressionSeeds(t *testing.T) {
	for _, c := range regressions {
		t.Run(c.promise, func(t *testing.T) {
			t.Parallel()
			if *released {
				expectFailure(t, c.seed, c.kind)
				return
			}
			for range repeats(t, 2) {
				if r := runSeed(t, c.seed); r.Violation != nil {
					t.Fatal(r.Report(setting(traceVar) != ""))
				}
			}
		})
	}
}

// expectFailure gives a seed several runs, since it does not fix the scheduler.
func expectFailure(t *testing.T, seed uint64, kind workload.Kind) {
	for range repeats(t, 20) {
		if r := runSeed(t, seed); r.Violation != nil && r.Violation.Kind == kind {
			t.Log(r.Report(setting(traceVar) != ""))
			return
		}
	}
	t.Errorf("seed %d gave no violation of the kind %q; if seeds draw something else now, find another", seed, kind)
}
