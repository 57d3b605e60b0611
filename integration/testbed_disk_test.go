package integration_test

import (
	"testing"

	"github.com/dlock/dlock/integration/testbed"
)

func TestTestbedPowerCutDropsWhatWasNotSynced(t *testing.T) {
	t.Parallel()
	n := testbed.Run(t, testbed.Spec{Kind: testbed.Redis, Fsync: true, PowerCuts: true}).Nodes[0]
	bedExpect(t, n, "OK", "SET", "synced", "v")
	bedExpect(t, n, "OK", "CONFIG", "SET", "appendfsync", "no")
	bedExpect(t, n, "OK", "SET", "written", "v")

	dropped, err := n.CutPower(t.Context())
	if testbed.Check(t, err); dropped == 0 {
		t.Error("the power cut dropped nothing")
	}
	testbed.Check(t, n.Start(t.Context()))
	bedExpect(t, n, "1", "EXISTS", "synced")
	bedExpect(t, n, "0", "EXISTS", "written")
}
