package dlock_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/backend"
)

// first applies a fault to the first n requests only.
func first(n int64, what fault) fault {
	var seen atomic.Int64
	return func(ctx context.Context, apply func()) error {
		if seen.Add(1) <= n {
			return what(ctx, apply)
		}
		apply()
		return nil
	}
}

func TestUnlockGetsPastADeadConnection(t *testing.T) {
	for name, c := range map[string]struct {
		fault fault
		limit time.Duration
	}{
		"cut":        {first(1, refuse), 0},
		"cut thrice": {first(3, refuse), 50 * time.Millisecond},
		"reply lost": {first(1, loseReply), 0},
		"silent":     {first(1, hang), 500 * time.Millisecond},
		"slow":       {first(1, slowReply(700*time.Millisecond)), 500 * time.Millisecond},
	} {
		inWorld(t, func(w world) {
			lease := w.lock(w.client.Mutex("a"))
			w.link.inject(c.fault, "Remove")
			w.must(lease.Unlock())
			if _, err := w.rival.Mutex("a").TryLock(w.Context()); err != nil || time.Since(w.start) > c.limit {
				w.Errorf("%s: a try after Unlock returned %v at %v", name, err, time.Since(w.start))
			}
		})
	}
}

func TestEveryIdempotentCallTriesAgain(t *testing.T) {
	inWorld(t, func(w world) {
		for _, method := range []string{"Enqueue", "Downgrade", "Queue", "Names", "Evict"} {
			w.link.inject(first(1, refuse), method)
		}
		lease, err := w.client.Mutex("a").TryLock(w.Context())
		w.must(err)
		w.must(lease.Downgrade(w.Context()))
		var listed string
		for name, err := range w.client.Names(w.Context()) {
			w.must(err)
			listed += name
		}
		w.must(w.client.ForceBreak(w.Context(), "a"))
		if w.entries("a", 0); listed != "a" || time.Since(w.start) > 50*time.Millisecond {
			w.Errorf("listed %q, and finished at %v", listed, time.Since(w.start))
		}

		w.link.inject(refuse, "Names")
		for _, err = range w.client.Names(w.Context()) {
			break
		}
		w.is(err, dlock.ErrUnavailable)
	})
}

func TestRefusedReleaseIsReportedButFailsNoWork(t *testing.T) {
	var seen recorder
	denied := errors.New("no right to delete")
	inWorld(t, func(w world) {
		seen = nil
		w.link.inject(func(context.Context, func()) error { return backend.Permanent(denied) }, "Remove")
		lease := w.lock(w.client.Mutex("a"))
		w.is(lease.Unlock(), denied)
		w.is(lease.Unlock(), denied)
		w.must(dlock.Do(w.Context(), w.client.Mutex("b"), func(context.Context, *dlock.Lease) error { return nil }))
		synctest.Wait()

		refusals := seen.of(dlock.EventReleaseFailed)
		if len(refusals) != 2 || refusals[1].Names[0] != "b" || !errors.Is(refusals[1].Err, denied) {
			w.Errorf("the refusals are %+v", refusals)
		}
		for _, hold := range seen.of(dlock.EventHold) {
			w.must(hold.Err)
		}
	}, seen.option())
}
