package integration_test

import (
	"io"
	"testing"

	"github.com/dlock/dlock/integration/lab"
	"github.com/dlock/dlock/integration/testbed"
)

// The lab runs this test binary again for each of its workers.
func init() { lab.ServeWorker() }

func TestLab(t *testing.T) {
	for _, tc := range []struct {
		setup, fault string
		doubled      int
	}{
		{"redis", "restart", 1},
		{"redis-guard", "restart", 0},
		{"etcd", "frozen", 1},
	} {
		cell := tc.setup + "/" + tc.fault
		t.Run(cell, func(t *testing.T) {
			t.Parallel()
			results := lab.NewResults()
			plan := lab.Plan{Setups: tc.setup, Faults: tc.fault, Trials: 1, Parallel: 1, Progress: io.Discard}
			testbed.Check(t, lab.Run(t.Context(), plan, results))

			if err := results.Check(); err != nil {
				t.Error(err)
			}
			c := results.Cells[cell]
			if len(c.Trials) != 1 || c.Doubled() != tc.doubled || c.Overdrawn("lock") != tc.doubled {
				t.Errorf("want one trial, in which two holders overdraw the account %d times; got %+v", tc.doubled, c)
			}
		})
	}
}
