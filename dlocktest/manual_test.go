package dlocktest_test

import (
	"context"
	"errors"
	"os"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/dlocktest"
)

func TestTheManualShowsThisCode(t *testing.T) {
	page, err := os.ReadFile("../docs/testing-your-code.md")
	want(t, err, nil)
	code, err := os.ReadFile("manual_test.go")
	want(t, err, nil)
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllSubmatch(page, -1)
	if len(blocks) == 0 {
		t.Fatal("the page has no code")
	}
	for _, block := range blocks {
		if !strings.Contains(string(code), string(block[1])) {
			t.Errorf("not in this file:\n%s", block[1])
		}
	}
}

// sendAll sends each invoice while it holds the lock.
func sendAll(ctx context.Context, c *dlock.Client, invoices []string, send func(string)) error {
	lock := c.Mutex("invoices", dlock.MaxWait(time.Minute))
	return dlock.Do(ctx, lock, func(ctx context.Context, _ *dlock.Lease) error {
		for _, invoice := range invoices {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			send(invoice)
		}
		return nil
	})
}

func TestALossStopsTheWork(t *testing.T) {
	store, sent := dlocktest.New(t), 0
	err := sendAll(t.Context(), store.Client(), []string{"a", "b", "c"}, func(string) {
		sent++
		store.Lose("invoices")
	})
	if !errors.Is(err, dlock.ErrLost) || sent != 1 {
		t.Fatalf("sent %d, and returned %v", sent, err)
	}
}

func TestAnOutageSendsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := dlocktest.New(t)
		store.Down()
		err := sendAll(t.Context(), store.Client(), []string{"a"}, func(string) { t.Error("sent") })
		if !errors.Is(err, dlock.ErrUnavailable) {
			t.Fatal(err)
		}
	})
}

func TestARivalIsWaitedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := dlocktest.New(t)
		rival, err := store.Client().Mutex("invoices").Lock(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		time.AfterFunc(40*time.Second, func() { _ = rival.Unlock() })
		err = sendAll(t.Context(), store.Client(), []string{"a"}, func(string) {
			if rival.Err() == nil {
				t.Error("sent while the rival held the lock")
			}
		})
		if err != nil {
			t.Fatal(err)
		}
	})
}
