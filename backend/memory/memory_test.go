package memory_test

import (
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/dlock/dlock"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// leaveAHold shares a store between two clients, and never unlocks.
func leaveAHold(t *testing.T) {
	var errs [2]error
	for i := range errs {
		c, err := dlock.Open(t.Context(), "mem://bubbles")
		if err != nil {
			t.Fatal(err)
		}
		defer c.Close()
		_, errs[i] = c.Mutex("a", dlock.MaxWait(time.Hour)).Lock(t.Context())
	}
	if errs[0] != nil || errs[1] != dlock.ErrBusy { //nolint:errorlint // nothing else may be wrapped in it
		t.Errorf("the two clients got %v, want a grant and ErrBusy", errs)
	}
}

func TestEachBubbleHasItsOwnNamedStores(t *testing.T) {
	synctest.Test(t, leaveAHold)
	synctest.Test(t, leaveAHold)
	for _, name := range []string{"side", "by side"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, leaveAHold)
		})
	}
}
